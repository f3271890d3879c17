"""Past a limit the refusal comes at once: each case runs with little memory and time to spare."""

import multiprocessing
import re
import resource
import struct
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image

import fastflow
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
IMAGE = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)


def capped(work):
    def child():
        torch.set_num_threads(1)
        data = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (data + 2**28, data + 2**28))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def huge_png(path):
    Image.new("L", (1, 1)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


PAST = {
    "draws": lambda model, _: fastflow.sample(model, IMAGE, n=10**12),
    "steps": lambda model, _: fastflow.sample(model, IMAGE, solver="heun", steps=10**9),
    "kept draws": lambda model, _: fastflow.sample(model, IMAGE.expand(999, -1, -1, -1), n=10**7),
    "paths": lambda model, _: fastflow.trajectories(model, IMAGE, n=10**7),
    "pixels": lambda model, folder: fastflow.sample(model, huge_png(folder / "a.png")),
    "classes": lambda *_: fastflow.Model.from_features(8, range(10**5)),
    "features": lambda *_: fastflow.Model.from_features(10**9, ["a", "b"]),
    "export": lambda model, folder: fastflow.export(model, folder / "m", solver="heun", steps=999),
}


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(case, tmp_path):
    model = tiny_model()
    fastflow.export, fastflow.trajectories  # noqa: B018

    def refused():
        with pytest.raises(ValueError, match=r"limit|needs 2 to"):
            PAST[case](model, tmp_path)

    capped(refused)


@pytest.mark.parametrize("size", [(1, 3_000_000), (3_000_000, 1)])
def test_a_thin_strip_is_not_resized_whole(size):
    model = tiny_model()
    expected = fastflow.sample(model, Image.new("RGB", (20, 20), "teal")).probs

    def same():
        found = fastflow.sample(model, Image.new("RGB", size, "teal")).probs
        assert torch.equal(found, expected)

    capped(same)
