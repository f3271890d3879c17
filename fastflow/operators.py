"""The sampler as a torch operator. Importing this registers it."""

from fastflow.sampler.operators import sample_head

__all__ = ["sample_head"]
