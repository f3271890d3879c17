import numpy as np

def instruction_sets() -> list[str]: ...
def survive_forks() -> None: ...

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
