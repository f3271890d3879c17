import os

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of red and blue images, as class folders and as train.csv and val.csv."""
    root = tmp_path_factory.mktemp("photos")
    rng = np.random.default_rng(0)
    for split, count in (("train", 65), ("val", 24)):
        lines = ["file,colour,person"]
        for i in range(count):
            colour = ("blue", "red")[i % 2]
            pixels = rng.integers(0, 120, (40, 36, 3), dtype=np.uint8)
            pixels[..., 0 if colour == "red" else 2] += 120
            (root / split / colour).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / split / colour / f"{i}.png")
            lines.append(f"{split}/{colour}/{i}.png,{colour},{split}{i // 4}")
        (root / f"{split}.csv").write_text("\n".join(lines) + "\n")
    return root
