"""CUDA sources, installed as `fastflow.cuda_sources` for NVRTC to compile."""
