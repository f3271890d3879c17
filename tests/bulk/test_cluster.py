"""Bulk prediction on a real Ray, which runs in a network namespace that has only loopback."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pandas
import pytest
import timm
import torch

import fastflow
from fastflow.bulk import answers as bulk_answers
from fastflow.bulk import cluster
from fastflow.common import weight_cache
from tests.bulk.loopback import ISOLATED, run_isolated
from tests.heads import add_reader, random_inputs, randomise
from tests.models import PREPROCESS, tiny_model

ray = pytest.importorskip("ray")

STRACE = ["strace", "-f", "--seccomp-bpf", "-s0", "-etrace=bind,connect,sendto,sendmsg,sendmmsg"]
UNREADABLE = ["03.png", "17.png"]
NOT_UTF8 = os.fsdecode(b"caf\xe9.png")


def run_traced(trace, *arguments, **resources):
    """How Python ended. It fails if any process names an address that is not loopback."""
    if not all(map(shutil.which, ["unshare", "ip", "strace"])):
        pytest.skip("needs unshare, ip and strace")
    if subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("cannot make a network namespace")
    done = run_isolated(
        [sys.executable, *arguments],
        tracer=[*STRACE, "-o", trace],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=400,
        **resources,
    )
    pattern = r'(\w+)\(\d+, .*?(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"'
    calls = set(re.findall(pattern, trace.read_text()))
    # Some versions of Ray listen on every interface, of which loopback is the only one here.
    addresses = {address for _, address in calls - {("bind", "0.0.0.0"), ("bind", "::")}}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert addresses or not resources["cpus"], done.stderr
    return done


@pytest.fixture(scope="module")
def job(photos, tmp_path_factory):
    """A folder with a model and images, and the table that one process makes of them."""
    root = tmp_path_factory.mktemp("cluster")
    (root / "images").mkdir()
    names = [f"{i:02}.png" for i in range(60)] + ["=1+1.png", 'a, "b".png', NOT_UTF8]
    for name, source in zip(names, sorted((photos / "train").rglob("*.png")), strict=False):
        (root / "images" / name).write_bytes(b"" if name in UNREADABLE else source.read_bytes())
    torch.manual_seed(0)
    classifier = timm.create_model("test_resnet", num_classes=2)
    model = randomise(fastflow.Model(classifier, ["=blue", "007"], preprocess=PREPROCESS))
    assert add_reader(model).head.taps
    data = *random_inputs(model, 200), torch.arange(200) % 2
    fastflow.calibrate(model, data, coverage=0.9, solver="heun", steps=2, progress=False)
    model.save(root / "model")
    paths = sorted((root / "images").iterdir())
    parts = bulk_answers.answers(model, paths, precision="float32")
    table = pandas.concat([pandas.DataFrame(part.columns) for part in parts], ignore_index=True)
    # Or rows out of order would pass.
    assert table["p_007"].dropna().diff().abs().median() > 1e-3
    return root, [path.name for path in paths], table


@pytest.fixture(scope="module")
def report(job):
    root = job[0]
    done = run_traced(root / "trace", "-m", "tests.bulk.cluster_script", root, cpus=2, gpus=2)
    assert done.returncode == 0, done.stderr
    return json.loads((root / "report.json").read_text())


def test_the_example_finds_this_machines_ray_and_writes_parquet(job, tmp_path):
    root, names, expected = job
    out = tmp_path / "new" / "out.parquet"
    arguments = "examples/ray_predict.py", root / "model", root / "images", out
    done = run_traced(tmp_path / "trace", *arguments, cpus=1)
    assert "2 unreadable" in done.stdout, done.stderr
    assert all(name in done.stdout for name in UNREADABLE)
    found = pandas.read_parquet(out)
    assert found.pop("file").tolist() == [
        str(root / "images" / name).replace("\udce9", r"\xe9") for name in names
    ]
    assert "accepted" in found
    pandas.testing.assert_frame_equal(found, expected, check_dtype=False, atol=2e-4)
    assert list(out.parent.iterdir()) == [out]


def test_a_killed_worker_loses_and_repeats_no_row(job, report):
    root, names, expected = job
    assert (root / "killed").exists()
    with (root / "out.csv").open(errors="surrogateescape", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:5] == ["file", "label", "confidence", "p_=blue", "p_007"]
    assert header[5:] == ["accepted", "reason", "familiar"]
    assert [row[0] for row in rows] == [name.replace("=", "'=") for name in names]
    for name, row, one in zip(names, rows, expected.values, strict=True):
        if name in UNREADABLE:
            assert row[1:] == [""] * 7
        else:
            assert (row[1], row[5]) == (one[0].replace("=", "'="), str(one[4]))
            assert list(map(float, row[2:5])) == pytest.approx(one[1:4], abs=1e-5)
    assert all(name in text for name, text in zip(UNREADABLE, report["failures"], strict=True))


def test_each_worker_loads_the_model_once_and_has_a_gpu_of_its_own(job, report):
    lines = (job[0] / "loads").read_text().splitlines()
    pids, devices, gpus = zip(*map(str.split, lines), strict=True)
    # The job may end before the killed worker's successor is up.
    assert len(pids) == len(set(pids)) in (2, 3)
    assert set(devices) == {"cuda"} and set(gpus) == {"0", "1"}


def test_a_workers_refusal_is_raised_as_it_is_and_leaves_no_file(job, report):
    assert report["refusal"].startswith("ValueError: backend 'cuda' cannot run")
    assert not (job[0] / "refused.csv").exists()


def test_a_job_with_no_room_warns_and_times_out(report):
    assert any("no room" in text and "threads=3" in text for text in report["warnings"])
    assert report["no room"].startswith("TimeoutError")


def test_a_job_leaves_ray_only_if_it_joined(report):
    assert report["joined"] == {"by the user": True, "by the job": False}


def test_with_no_running_ray_the_error_says_how_to_start_one(job, tmp_path):
    arguments = "examples/ray_predict.py", job[0] / "model", job[0] / "images", tmp_path / "p.csv"
    last = run_traced(tmp_path / "trace", *arguments, cpus=0).stderr.splitlines()[-1]
    assert last.startswith("ConnectionError: no Ray answers") and "ray start --head" in last


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))


def test_the_address_that_would_start_a_ray_is_refused(no_ray, monkeypatch):
    with pytest.raises(ValueError, match="starts none"):
        list(cluster.answers(tiny_model(), ["a.png"], address="local"))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    for address in (None, "auto"):
        with pytest.raises(ValueError, match="starts none"):
            list(cluster.answers(tiny_model(), ["a.png"], address=address))


def test_a_worker_reads_its_weights_for_no_task(job, monkeypatch):
    root, names, expected = job
    model, threads = fastflow.load(root / "model"), torch.get_num_threads()
    worker = cluster.Worker(model, "cpu", threads, root / "images", {"precision": "float32"})
    worker.answer(names[:1])
    monkeypatch.setattr(weight_cache, "checksum", lambda _: pytest.fail("the weights were read"))
    (part,) = worker.answer(names[1:3])
    assert part.columns["p_007"] == pytest.approx(expected["p_007"][1:3].tolist(), abs=1e-5)


class FakeRay:
    """A call is a function, and the newest finishes first."""

    exceptions = ray.exceptions

    def __init__(self, answer):
        self.answer, self.workers, self.killed, self.is_initialized = answer, [], [], lambda: True
        self.kill = self.killed.append

    def start(self):
        ready = SimpleNamespace(remote=lambda: lambda: None)
        answer = SimpleNamespace(remote=lambda task: lambda: self.answer(task))
        self.workers.append(Mock(ready=ready, answer=answer))
        return self.workers[-1]

    def wait(self, calls, timeout):
        return calls[-1:], calls[:-1]

    def get(self, call):
        return call()

    def run(self):
        return cluster._in_order(self, self.start, 2, range(100), timeout=1)


def test_few_tasks_pass_a_slow_one_and_the_order_holds():
    answered = []
    fake = FakeRay(lambda task: answered.append(task) or [task])
    parts = fake.run()
    assert next(parts) == 0
    assert len(answered) == 2 * cluster.AHEAD and answered[-1] == 0
    assert list(parts) == list(range(1, 100))
    assert fake.killed == fake.workers


def test_a_task_that_kills_every_worker_ends_the_job():
    def answer(task):
        if task == 40:
            raise ray.exceptions.WorkerCrashedError
        return [task]

    fake = FakeRay(answer)
    with pytest.raises(RuntimeError, match="keep dying"):
        list(fake.run())
    assert set(fake.killed) == set(fake.workers)


def test_after_ray_is_left_no_call_can_start_another():
    fake = FakeRay(lambda task: [task])
    next(parts := fake.run())
    fake.is_initialized, fake.wait = lambda: False, None
    with pytest.raises(ConnectionError, match="left Ray"):
        list(parts)
    assert not fake.killed


@pytest.mark.parametrize(
    "placement, match",
    [({"workers": 0}, "workers"), ({"threads": 0.5}, "threads"), ({"device": "cuda:1"}, "picks")],
)
def test_a_bad_placement_is_refused_before_ray_is_joined(no_ray, placement, match):
    with pytest.raises((TypeError, ValueError), match=match):
        list(cluster.answers(tiny_model(), ["a.png"], **placement))


def test_no_images_need_no_ray(no_ray):
    assert list(cluster.answers(tiny_model(), [])) == []


@pytest.mark.parametrize(
    "has, device, threads, expected",
    [
        ({"CPU": 9}, None, None, ("cpu", 1, 9)),
        ({"CPU": 9, "GPU": 1}, "cpu", 2, ("cpu", 2, 4)),
        ({"CPU": 9, "GPU": 2}, None, None, ("cuda", 4, 2)),
        ({"CPU": 96, "GPU": 2}, None, None, ("cuda", 8, 2)),
        ({"CPU": 9}, "cuda", None, ("cuda", 8, 0)),
    ],
)
def test_workers_fill_the_cluster(has, device, threads, expected):
    assert cluster._place(has, device, threads) == expected


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\] extra"):
        list(cluster.answers(tiny_model(), ["a.png"]))
