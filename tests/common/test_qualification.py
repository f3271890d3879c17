"""The machinery of checks, with real children."""

import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from fastflow.common import qualification
from fastflow.common.qualification import cards, trials, verdicts
from fastflow.common.qualification.verdicts import SOON, TOMORROW, Verdict
from tests.common import kernels
from tests.common.kernels import check, starts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="checks run on Linux")
CPU = torch.device("cpu")
JOB = """
import sys, torch
from fastflow.common import qualification
from tests.common.kernels import check
kernel, cpu = check(sys.argv[1], sys.argv[2], timeout=int(sys.argv[3])), torch.device("cpu")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    yield tmp_path / "cache" / "checks"
    (tmp_path / "gate").unlink(missing_ok=True)


@pytest.fixture
def gate(tmp_path):
    """Children wait until it is deleted."""
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


def job(code, fault, folder, timeout=300, **options):
    command = [sys.executable, "-c", JOB + code, fault, folder, str(timeout)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes, **options)


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_good_kernel_passes_in_the_background_once(tmp_path, gate):
    kernel = check("none", tmp_path)
    assert qualification.cached(kernel, CPU) is None
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda _: qualification.passed(kernel, CPU), range(64)))
    assert qualification.verdict(kernel, CPU) is None
    gate.unlink()
    until(lambda: qualification.passed(kernel, CPU))
    (row,) = qualification.verdict(kernel, CPU).measurements
    assert 0 < row.error < 1e-7 and row.seconds < row.replaced_seconds
    assert qualification.passed(check("none", tmp_path), CPU)  # from the disk
    (processes,) = starts(tmp_path)
    assert not any(map(psutil.pid_exists, processes))  # not even as zombies


@pytest.mark.parametrize(
    ("fault", "reason", "lasting"),
    [
        ("hangs", "hung for 2 s on a small job", True),
        ("crashes", r"crashed \(Segmentation fault\) on a small job", True),
        ("exits", "exit status 3", True),
        ("is wrong", "error is 0.01 on a small job", True),
        ("varies", "vary between runs", True),
        ("is slower", "no faster", False),
        ("is killed", r"stopped \(Killed\)", False),
        ("lacks memory", "OutOfMemoryError", False),
    ],
)
def test_a_failure_warns_once_and_is_remembered(tmp_path, fault, reason, lasting):
    kernel = check(fault, tmp_path, timeout=2 if fault == "hangs" else 60)
    with pytest.warns(UserWarning, match=f"kernel {fault} is not used on cpu.*{reason}") as caught:
        warnings.simplefilter("always")
        assert not any(qualification.passed(kernel, CPU, wait=True) for _ in range(3))
    assert len(caught) == 1
    remembered = qualification.verdict(check(fault, tmp_path), CPU)
    assert not remembered.passed and (remembered.expires is None) == lasting
    (processes,) = starts(tmp_path)
    assert all(map(ended, processes))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("gives NaN", "is nan"), ("is short", "is inf"), ("raises", "memory access was encountered")],
)
def test_other_faults_of_a_kernel(tmp_path, fault, reason):

    found = trials.examine(kernels.trials(CPU, fault, tmp_path), CPU)
    assert not found.passed and reason in found.reason and found.expires is None


@pytest.mark.parametrize(("later", "wait"), [(2.0, TOMORROW), (5.0, SOON)])
def test_a_loss_on_a_busy_card_is_soon_forgotten(monkeypatch, later, wait):
    times = [[2.0] + [later] * (trials.ROUNDS - 1), [1.0] * trials.ROUNDS]
    monkeypatch.setattr(trials, "race", lambda *_: times)
    one = [torch.ones(1)]
    found = trials.examine([trials.Trial("a job", lambda: one, one, 0, lambda: one)], CPU)
    assert found.expires - time.time() == pytest.approx(wait, abs=60)


def test_a_passing_trouble_expires_and_never_replaces_a_verdict(tmp_path, monkeypatch, cache):
    kernel, full = check("follows a file", tmp_path), tmp_path / "full"
    full.touch()
    assert "MemoryError" in qualification.verdict(kernel, CPU, wait=True).reason
    full.unlink()
    (path,) = cache.glob("*.json")
    verdicts.write(path, Verdict.for_now("long ago", -1))
    with monkeypatch.context() as patch:
        patch.setattr(verdicts, "time", SimpleNamespace(time=lambda: time.time() + SOON))
        assert qualification.passed(kernel, CPU, wait=True)
    full.touch()
    assert not qualification.run(kernel, CPU).passed
    assert qualification.cached(kernel, CPU).passed
    full.rename(tmp_path / "broken")
    assert qualification.run(kernel, CPU) == qualification.cached(kernel, CPU)
    assert not qualification.cached(kernel, CPU).passed


def test_short_jobs_leave_one_check_behind_which_still_times_out(tmp_path, gate):
    jobs = [job("print(qualification.passed(kernel, cpu))", "hangs", tmp_path, 5) for _ in range(2)]
    # Their pipes close although the check cannot have ended.
    assert [each.communicate(timeout=60)[0] for each in jobs] == ["False\n"] * 2
    assert qualification.cached(check("hangs", tmp_path), CPU) is None
    gate.unlink()
    assert "hung" in qualification.verdict(check("hangs", tmp_path), CPU, wait=True).reason
    (processes,) = starts(tmp_path)
    until(lambda: all(map(ended, processes)))


def test_a_hang_ends_even_if_the_supervisor_was_killed(tmp_path, gate):
    kernel = check("none", tmp_path, timeout=2)
    qualification.verdict(kernel, CPU)
    ((child, supervisor),) = until(lambda: starts(tmp_path))
    os.kill(supervisor, signal.SIGKILL)
    assert "stopped" in qualification.verdict(kernel, CPU, wait=True).reason
    until(lambda: ended(child))
    assert qualification.cached(kernel, CPU) is None


def test_ctrl_c_stops_the_caller_and_not_the_check(tmp_path, gate):
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "qualification.passed(kernel, cpu, wait=True)"
    caller = job(code, "none", tmp_path, process_group=0)
    until(lambda: starts(tmp_path))
    os.killpg(caller.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in caller.communicate(timeout=60)[0]
    gate.unlink()
    assert until(lambda: qualification.cached(check("none", tmp_path), CPU)).passed


def test_a_forked_process_learns_the_verdict(tmp_path):
    code = """
import os
qualification.passed(kernel, cpu)
qualification._lock.acquire()  # as another thread might have at the fork
if not os.fork():
    print(qualification.passed(kernel, cpu, wait=True), flush=True)
    os._exit(0)
os.wait()
"""
    assert job(code, "none", tmp_path).communicate(timeout=60)[0].endswith("True\n")
    assert len(starts(tmp_path)) == 1


@pytest.mark.parametrize("writable", [True, False])
def test_checks_take_turns_on_a_card(tmp_path, gate, cache, writable):
    if not writable:
        cache.parent.touch()
    first, second = check("none", tmp_path), check("another", tmp_path)
    qualification.verdict(first, CPU)
    ((_, supervisor),) = until(lambda: starts(tmp_path))
    others = {*psutil.Process().children()}
    qualification.verdict(second, CPU)
    (waiting,) = {*psutil.Process().children()} - others
    until(lambda: any(f.path.endswith(("cpu.lock", "supervisor.py")) for f in waiting.open_files()))
    time.sleep(0.5)
    assert psutil.Process(supervisor).children() and not waiting.children()
    gate.unlink()
    assert all(qualification.passed(kernel, CPU, wait=True) for kernel in (first, second) * 2)
    assert len(starts(tmp_path)) == 2


def test_a_check_that_cannot_be_cached_ends_with_its_caller(tmp_path, gate, cache):
    cache.parent.touch()
    caller = job("qualification.passed(kernel, cpu, wait=True)", "none", tmp_path)
    (processes,) = until(lambda: starts(tmp_path))
    caller.kill()
    caller.communicate()
    until(lambda: all(map(ended, processes)))


def test_a_damaged_verdict_is_made_again(tmp_path, cache):
    kernel = check("none", tmp_path)
    path = Path(qualification._order(kernel, CPU, False)[0].path)
    cache.mkdir(parents=True)
    for text in (b"", b'[true, "", [', b"\xff\xfe\0", b"null", b'[true, "", [[1]], null]'):
        path.write_bytes(text)
        assert qualification.cached(kernel, CPU) is None
    assert qualification.passed(kernel, CPU, wait=True) and qualification.cached(kernel, CPU).passed


def test_the_child_imports_nothing_from_the_current_folder(tmp_path):
    for name in ("queue", "resource", "sitecustomize", "torch"):
        plant = f"open({str(tmp_path / 'imported')!r}, 'w')"
        (tmp_path / f"{name}.py").write_text(plant)
    code = "import os; os.chdir(sys.argv[2]); print(qualification.passed(kernel, cpu, wait=True))"
    # With -c, the path starts with whichever folder is current.
    assert job(code, "looks around", tmp_path).communicate(timeout=60)[0] == "True\n"
    assert not (tmp_path / "imported").exists()


def test_a_check_that_cannot_start_fails_for_now(tmp_path, monkeypatch):
    absent = qualification.Check("absent", "tests.common.kernels:absent")
    found = qualification.verdict(absent, CPU, wait=True)
    assert "AttributeError" in found.reason and found.expires
    monkeypatch.setattr(qualification, "PYTHON", (str(tmp_path / "python"),))
    found = qualification.verdict(check("none", tmp_path), CPU)
    assert "could not start" in found.reason and found.expires


@pytest.fixture
def card(monkeypatch, tmp_path):
    """What torch and the driver would say of a card."""
    gpu = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, uuid="a-b")
    gpu.cuda, gpu.mode, gpu.free, gpu.cudnn, gpu.opened = 13000, 0, 2**35, 90000, False

    def answer(name):
        def function(pointer, *_):
            pointer._obj.value = getattr(gpu, name)
            return 0

        return function

    driver = SimpleNamespace(cuDriverGetVersion=answer("cuda"), cuDeviceGetAttribute=answer("mode"))
    monkeypatch.setattr(cards.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(cards, "DRIVER_VERSION", tmp_path / "driver")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: gpu.cudnn)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(gpu, "opened", True))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gpu.free, 2**36))
    return gpu


def test_a_verdict_holds_for_one_source_card_driver_and_compiler(tmp_path, monkeypatch, card):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "made_up").mkdir()
    (tmp_path / "made_up" / "__init__.py").write_text("raise ImportError")
    kernel = check("none", tmp_path, sources=("made_up",))
    changes = [
        lambda: None,
        lambda: (tmp_path / "made_up" / "ring.cuh").write_text("1"),
        lambda: (tmp_path / "driver").write_text("580.1"),
        lambda: setattr(card, "name", "A100"),
        lambda: setattr(card, "cuda", 13010),
        lambda: setattr(card, "cudnn", 91000),
        lambda: monkeypatch.setattr(torch, "__version__", "3.0"),
    ]
    for change in changes:
        change()
        assert qualification.cached(kernel, torch.device("cuda")) is None
        path = Path(qualification._order(kernel, torch.device("cuda:1"), False)[0].path)
        path.parent.mkdir(parents=True, exist_ok=True)
        verdicts.write(path, Verdict(True))
        assert qualification.cached(kernel, torch.device("cuda")).passed


def test_the_child_gets_the_callers_card(card):
    assert cards.identify(torch.device("cuda:1"))[2:] == (
        "cuda:0",
        {"CUDA_VISIBLE_DEVICES": "GPU-a-b"},
    )
    assert cards.open_card("cuda:0", "a-b", asked=False) == torch.device("cuda:0")
    with pytest.raises(RuntimeError, match="another card"):
        cards.open_card("cuda:0", "c-d", asked=True)
    card.name = "H100 MIG 1g.10gb"
    assert cards.identify(torch.device("cuda:1"))[2:] == ("cuda:1", {})


def test_an_exclusive_or_full_card_is_checked_only_on_request(card):
    card.mode = 3
    with pytest.raises(RuntimeError, match="one process at a time"):
        cards.open_card("cuda:0", "a-b", asked=False)
    assert not card.opened
    card.mode, card.free = 0, 2**27
    with pytest.raises(RuntimeError, match="GiB free"):
        cards.open_card("cuda:0", "a-b", asked=False)
    card.mode = 3
    device = cards.open_card("cuda:0", "a-b", asked=True)

    def fail():
        raise RuntimeError("CUDNN_STATUS_INTERNAL_ERROR")

    assert trials.examine([trials.Trial("a job", fail, [], 0)], device).expires
