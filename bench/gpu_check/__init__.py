"""`make gpu-check`: the GPU's tests, its qualification and its benchmarks, in one JSON file."""
