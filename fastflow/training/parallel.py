"""Training in several processes under torchrun. In a single process each of these does nothing."""

import atexit
import os
from typing import TypeVar

import torch
from torch import distributed, nn

T = TypeVar("T")


def join(model: nn.Module) -> None:
    """Join torchrun's process group, and move a model that is on a GPU to this process's own."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model.cuda()
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(_leave)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_main() -> bool:
    return rank() == 0


def share(value: T) -> T:
    """The main process's `value`."""
    box = [value]
    if size() > 1:
        distributed.broadcast_object_list(box, src=0)
    return box[0]


def share_weights(module: nn.Module) -> None:
    """Give every process the main one's weights."""
    if size() > 1:
        module.load_state_dict(share({k: v.cpu() for k, v in module.state_dict().items()}))
