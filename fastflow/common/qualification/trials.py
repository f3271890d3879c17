"""The child of a check: it holds a kernel to float64, to its own bits and to the clock."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastflow.common.qualification import START_SECONDS, Order, cards
from fastflow.common.qualification.verdicts import SOON, TOMORROW, Measurement, Verdict

REPEATS = 8
# The best of many short rounds is one that no other job cut into.
ROUNDS = 40
BUSY = 1.25  # a median round this much above the best one shows another job on the card
# cuBLAS and cuDNN report a lack of memory in many ways, so any error on a full card counts as one.
FULL_BYTES = 256 * 2**20
NOT_THE_KERNEL = (
    ImportError,
    MemoryError,
    OSError,
    subprocess.SubprocessError,  # from the C compiler
    torch.OutOfMemoryError,
)


class Trial(NamedTuple):
    job: str
    run: Callable[[], Sequence[Tensor]]
    exact: Sequence[Tensor]
    tolerance: float
    replaced: Callable[[], object] | None = None  # what it must be faster than


def examine(
    trials: Iterable[Trial], device: torch.device, begin: Callable[[str], None] = lambda step: None
) -> Verdict:
    rows: list[Measurement] = []
    verdict = Verdict(True)
    try:
        begin(step := "the set-up")
        for trial in trials:
            begin(step := trial.job)
            first = [tensor.clone() for tensor in trial.run()]
            error = worst_error(first, trial.exact)
            rows.append(Measurement(step, error, trial.tolerance))
            if not error <= trial.tolerance:
                reason = f"its error is {error:.2g} on {step}, above {trial.tolerance:g}"
                return Verdict(False, reason, tuple(rows))
            if not all(all(map(torch.equal, first, trial.run())) for _ in range(REPEATS)):
                return Verdict(False, f"its answers vary between runs on {step}", tuple(rows))
            if trial.replaced:
                ours, theirs = race((trial.run, trial.replaced), device)
                rows[-1] = rows[-1]._replace(seconds=min(ours), replaced_seconds=min(theirs))
                if min(ours) >= min(theirs):
                    # A card that is evenly busy looks idle, so even that loss is not for ever.
                    busy = any(sorted(t)[ROUNDS // 2] > BUSY * min(t) for t in (ours, theirs))
                    reason = f"it is no faster on {step}{', with the card busy' * busy}"
                    verdict = Verdict.for_now(reason, SOON if busy else TOMORROW)
            begin(step := "the set-up")
    except Exception as error:  # compilers and drivers have errors of every type
        reason = f"it failed on {step} ({_brief(error)})"
        full = "out of memory" in str(error) or cards.has_less_than(FULL_BYTES, device)
        innocent = full or isinstance(error, NOT_THE_KERNEL)
        verdict = Verdict.for_now(reason) if innocent else Verdict(False, reason)
    return verdict._replace(measurements=tuple(rows))


def worst_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """NaN if any element is."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in exact]:
        return torch.inf
    pairs = zip(found, exact, strict=True)
    errors = [(ours - right).abs().max() / right.abs().max().clamp(min=1) for ours, right in pairs]
    return torch.stack(errors).max().item()


def race(calls: Sequence[Callable[[], object]], device: torch.device) -> list[list[float]]:
    """Each call's seconds, in rounds that take turns, so that all meet the same load."""
    times: list[list[float]] = [[] for _ in calls]
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            synchronize(device)
            start = time.perf_counter()
            call()
            synchronize(device)
            own.append(time.perf_counter() - start)
    return times


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main(order: Order) -> None:
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for what libraries print

    def say(message: str | Verdict) -> None:
        signal.alarm(order.timeout + 5)  # which ends a hang even if the supervisor was killed
        print(f"\n{json.dumps(message)}", file=report, flush=True)

    signal.alarm(START_SECONDS + 5)
    torch.manual_seed(0)
    try:
        device = cards.open_card(order.device, order.uuid, order.afresh)
        function = pkgutil.resolve_name(order.function)
    except Exception as error:
        return say(Verdict.for_now(f"its check could not start ({_brief(error)})"))
    with torch.no_grad():
        return say(examine(function(device, *order.arguments), device, say))


if __name__ == "__main__":
    main(Order(*json.loads(sys.argv[1])))
