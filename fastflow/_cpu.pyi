from typing import Any

import numpy as np

def instruction_sets() -> list[str]: ...
def survive_forks() -> None: ...
def resize(
    isa: str,
    pixels: np.ndarray,
    transposed: bool,
    x_starts: np.ndarray,
    x_weights: np.ndarray,
    y_starts: np.ndarray,
    y_weights: np.ndarray,
    /,
) -> np.ndarray: ...

class Sampler:
    def __init__(
        self,
        isa: str,
        half: bool,
        anchored: bool,
        sizes: tuple[int, ...],
        start: tuple[float, float],
        arrays: dict[str, np.ndarray],
        hidden: list[np.ndarray],
        /,
    ) -> None: ...
    def run(
        self, features: np.ndarray, logits: np.ndarray, noise: np.ndarray, threads: int, /
    ) -> tuple[np.ndarray, np.ndarray, bool]: ...

def packed_words(isa: str, math: int, depth: int, columns: int, /) -> int: ...
def pack(isa: str, math: int, matrices: np.ndarray, out: np.ndarray, /) -> None: ...

class Network:
    def __init__(self, isa: str, steps: list[Any], outputs: list[Any], layout: Any, /) -> None: ...
    def memory_floats(self, threads: int, images: int, /) -> int: ...
    def run(
        self, pixels: np.ndarray, affine: np.ndarray, threads: int, memory: np.ndarray, /
    ) -> list[np.ndarray]: ...

class PairScorer:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def cosines(
        self, values: np.ndarray, lengths: np.ndarray, pairs: np.ndarray, out: np.ndarray, /
    ) -> None: ...
    def mark(self, pairs: np.ndarray, out: np.ndarray, /) -> None: ...
    def nearest(
        self, values: np.ndarray, lengths: np.ndarray, centres: np.ndarray, out: np.ndarray, /
    ) -> None: ...
    def beta(
        self,
        maps: np.ndarray,
        edge: float,
        cosines: np.ndarray,
        sides: np.ndarray,
        out: np.ndarray,
        /,
    ) -> None: ...
