"""Random numbers that depend on the step alone, so that a resumed run draws the same ones."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(*keys: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which dropout and users' transforms use, then restore them."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    gpus = [device] if device is not None and device.type == "cuda" else []
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
