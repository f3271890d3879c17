"""The interface of `fastflow._cpu`, over a build of main.cpp for a processor with no Python."""

import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np

UNET = "gate_weight gate_bias state_weight prior_weight out_weight out_bias scale shift"


class Emulated:
    def __init__(self, command):
        self.command = command
        self.names = subprocess.check_output(command, text=True).split()

    def instruction_sets(self):
        return self.names

    def survive_forks(self):
        """Every call has a process of its own."""

    def call(self, parts, *arguments):
        given = b"".join(np.int64(part.nbytes).tobytes() + part.tobytes() for part in parts)
        return subprocess.check_output([*self.command, *arguments], input=given)

    def resize(self, isa, pixels, transposed, *filters):
        x, y = filters[1].shape, filters[3].shape
        numbers = np.int32([*pixels.shape, transposed, *x, *y])
        found = self.call([numbers, pixels, *filters], isa, "resize")
        return np.frombuffer(found, np.uint8).reshape(3, y[0], x[0])

    def PairScorer(self, isa, threads):
        def run(method, *arguments):
            *parts, out = map(np.asarray, arguments)
            numbers = np.int32([*parts[0].shape, len(parts[-1]), len(out), threads])
            out[:] = np.frombuffer(self.call([numbers, *parts], isa, method), out.dtype)

        methods = "cosines", "mark", "nearest", "beta"
        return SimpleNamespace(**{name: partial(run, name) for name in methods})

    def Sampler(self, isa, half, anchored, sizes, start, arrays, hidden):
        def run(features, logits, noise, threads):
            (images, state), n = logits.shape, noise.shape[-2]
            numbers = [half, anchored, bool(hidden), features.shape[1], state, len(sizes)]
            numbers += [len(arrays["table"]), images, n, noise.ndim == 2, threads]
            parts = [np.int32(numbers), np.int32(sizes), np.float32(start)]
            parts += [arrays["inverse_temperature"], arrays["table"], *hidden]
            parts += [arrays[name] for name in UNET.split() if hidden]
            parts += [features, logits, noise]
            found = self.call(parts, isa)
            mean, draws = np.split(np.frombuffer(found, np.float32).copy(), [images * state])
            finite = np.isfinite(mean).all()
            return draws.reshape(images, n, state), mean.reshape(images, state), finite

        return SimpleNamespace(run=run)
