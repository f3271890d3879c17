"""Backend `cuda`: the Hopper kernels in csrc/cuda, compiled on first use."""

import torch
from torch import Tensor

from fastflow.backends.base import Backend, Output
from fastflow.backends.cuda import compiler, driver
from fastflow.backends.cuda.job import GATES, MAX_ROWS, Job, pad_state, pick_variant, plan
from fastflow.backends.cuda.packing import pack
from fastflow.head.program import Program


class Cuda(Backend):
    name = "cuda"
    precisions = ("half",)
    max_state = 128

    @classmethod
    def missing(cls, device: torch.device) -> str | None:
        if not torch.cuda.is_available() or torch.version.hip:
            return "torch finds no NVIDIA GPU"
        if device.type != "cuda":
            return f'the model is on {device}: move it with model.to("cuda")'
        if torch.cuda.get_device_capability(device) != (9, 0):
            return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (sm_90)"
        try:
            compiler.nvrtc_version()
        except ImportError:
            return "the cuda-bindings package is not installed"
        except (OSError, RuntimeError) as error:
            return f"NVRTC did not load ({error})"
        return None

    @classmethod
    def describe(cls, device: torch.device) -> str:
        version = ".".join(map(str, compiler.nvrtc_version()))
        return f"NVRTC {version} on {torch.cuda.get_device_name(device)}"

    def __init__(self, program: Program, device: torch.device, precision: str) -> None:
        self.anchored, self.unet = program.anchored, program.unet
        self.padded = pad_state(program.space.width)
        self.processors = driver.processors(device)
        self.arrays = {name: t.to(device) for name, t in pack(program, self.padded).items()}
        # What every call's job starts from.
        self.template = Job(
            state=program.space.width,
            evaluations=program.loops,
            noise_weight=program.start[0],
            prior_weight=program.start[1],
            **{name: array.data_ptr() for name, array in self.arrays.items()},
        )

    def run(self, features: Tensor, logits: Tensor, noise: Tensor) -> Output:
        (images, state), n = logits.shape, noise.shape[-2]
        if images * n > MAX_ROWS:
            raise ValueError(f"backend 'cuda' takes up to {MAX_ROWS} draws of an image, not {n}")
        variant = pick_variant(self.padded, images * n, self.processors, self.unet)
        kernels = driver.load(variant, features.get_device())
        averaged = draws = features.new_empty((images, n, state))

        job = Job.from_buffer_copy(self.template)
        job.images, job.n, job.noise_rows = images, n, noise.numel() // state
        job.features, job.logits = features.data_ptr(), logits.data_ptr()
        job.width, job.noise, job.draws = features.shape[1], noise.data_ptr(), draws.data_ptr()
        if self.unet:
            conditioning = features.new_empty((images, GATES // 2 + self.padded))
            job.conditioning = conditioning.data_ptr()
        if self.anchored:
            averaged = torch.empty_like(draws)
            job.posteriors = averaged.data_ptr()
        launches = plan(variant, images, n, job.evaluations, self.processors)
        if self.unet and launches[-1].turns.length < job.evaluations:
            paused = torch.empty_like(draws)
            job.paused = paused.data_ptr()
        kernels.launch(job, launches)
        return draws, averaged.mean(dim=1), False
