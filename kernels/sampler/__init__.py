"""Triton kernels. They are installed as `fastflow.kernels`."""
