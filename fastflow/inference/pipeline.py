"""Takes batches of pixels through the classifier and, where they share a CUDA graph, the head."""

import warnings
import weakref
from functools import partial

import torch
from torch import Tensor

from fastflow.backends.adaptive import Adaptive
from fastflow.backends.base import Backend
from fastflow.backends.reference import Reference
from fastflow.common.cuda_graphs import Work
from fastflow.engines.base import first_line
from fastflow.engines.cudnn import CudnnEngine, checked
from fastflow.engines.runner import Runner
from fastflow.head.network import Head
from fastflow.head.noise import CACHED_VALUES, shared_noise
from fastflow.head.rows import as_rows, read_rows
from fastflow.inference.job import Job
from fastflow.sampler.draw import Batch, call_size

# Each is some 45 nodes of a graph. A job with more has large kernels or a very long solver.
MAX_GRAPH_EVALUATIONS = 128

_unrecordable: "weakref.WeakSet[Backend]" = weakref.WeakSet()


class Pipeline:
    def __init__(self, job: Job, runner: Runner) -> None:
        self.job, self.runner, self.head = job, runner, job.head

    def __call__(self, pixels: Tensor) -> Batch:
        engine = self.runner.pick(pixels)
        if isinstance(engine, CudnnEngine) and self._head_joins(len(pixels)):
            try:
                return self._replay(engine, pixels)
            except (OverflowError, torch.OutOfMemoryError):
                pass  # the runner has a remedy for each
            except Exception as error:
                _unrecordable.add(self.job.plan.backend)
                why = first_line(error)
                warnings.warn(f"the head runs outside the classifier's graph: {why}", stacklevel=1)
        return self.job.read(as_rows(self.head, *self.runner.run(engine, pixels)))

    def _head_joins(self, images: int) -> bool:
        planned, n, width = self.job.plan, self.job.options.n, self.head.space.width
        most_images, most_draws = call_size(planned, width, n)
        backend = planned.backend
        # A kernel is one launch. The torch backend runs each evaluation on each slice of draws.
        evaluations = backend.evaluations(images, n) if isinstance(backend, Reference) else 1
        return (
            self.job.shares_noise
            and n * width <= CACHED_VALUES
            and (images <= most_images and n <= most_draws)
            and evaluations <= MAX_GRAPH_EVALUATIONS
            and not (isinstance(backend, Adaptive) or backend in _unrecordable)
            and not self.runner.fitting
        )

    def _replay(self, engine: CudnnEngine, pixels: Tensor) -> Batch:
        planned, (n, _, _, seed) = self.job.plan, self.job.options
        noise = shared_noise(n, self.head.space.width, seed, planned.device)
        work = partial(_both, engine.forward, self.head, planned.backend)
        found = engine.graphs.replay((planned.backend, n), work, pixels, noise)
        draws, mean, *novelty = found[3:]
        return Batch(*checked(found[:3]), (draws, mean, False), novelty[0] if novelty else None)


def _both(
    classifier: Work, head: Head, backend: Backend, pixels: Tensor, noise: Tensor
) -> tuple[Tensor, ...]:
    *encoded, total = classifier(pixels)
    features, logits = (t.contiguous() for t in read_rows(head, *encoded))
    novelty = [] if head.familiarity is None else [head.familiarity(encoded[0])]
    return features, logits, total, *backend.run(features, logits, noise)[:2], *novelty
