"""TensorBoard logs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from fastflow.common.extras import require
from fastflow.training import parallel

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def open_logs(folder: str | os.PathLike[str] | None) -> Iterator[Log]:
    """A function that records some values at a step, or that does nothing if there is no folder."""
    if folder is None or not parallel.is_main():
        yield lambda step, values: None
        return
    with require("torch.utils.tensorboard", "logs").SummaryWriter(os.fspath(folder)) as writer:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log
