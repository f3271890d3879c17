"""Times one cell."""

import re
import statistics
import time
from pathlib import Path

import torch

from bench import peers
from bench.cells import CARD, Case, Cell
from bench.isolated import step, wanted

ROUNDS = 3  # contenders take turns, so that a slow moment of the machine hits them all
ROUND_SECONDS = 0.15
SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


def timed(run, inputs, device):
    """Seconds until the result is ready."""
    start = time.perf_counter()
    run(*inputs)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def repeat(run, inputs, device):
    time.sleep(SETTLE_SECONDS)
    times = [timed(run, inputs, device)]
    while sum(times) < ROUND_SECONDS:
        times += [timed(run, inputs, device) for _ in times]
    return times[len(times) // 4 :]


def device_seconds(run, inputs):
    """GPU time alone: many replays queued behind one another, between two events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    count = max(3, min(200, int(0.1 / timed(run, inputs, inputs[0].device))))
    start.record()
    for _ in range(count):
        run(*inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


def first_call(build, inputs, device):
    """The contender, the seconds to its first answer, that answer, and the memory beyond it."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status("VmRSS")
    start = time.perf_counter()
    run = build()
    outputs = [torch.as_tensor(output).cpu() for output in run(*inputs)]
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else status("VmHWM")
    return run, seconds, outputs, max(0, peak - before - sum(output.nbytes for output in outputs))


@torch.no_grad()
def measure(cell: dict, device: str) -> dict:
    """One row for each contender. Ours go first, in a new process, so their first call is cold."""
    case = Case(Cell(**cell), device)
    ours, rows, runs = case.backends(), {}, {}
    # Float64 is slow, and every image is alike, so the first few stand for all.
    exact = case.ours("torch", "float64", False)(*(tensor[:8] for tensor in case.inputs))
    builders = ours | case.peers()
    for name in filter(wanted, builders):
        with step(name):
            runs[name], seconds, outputs, extra = first_call(
                builders[name], case.inputs, case.device
            )
        rows[name] = {"first_call_s": seconds, "peak_mb": extra / 1e6}
        if name != CARD:
            for key, got, expected in zip(("draws", "probs"), outputs, exact, strict=True):
                rows[name][f"{key}_error"] = (got[:8] - expected.cpu()).abs().max().item()

    unoptimized = {name: ours[name](optimized=False) for name in runs.keys() & ours.keys()}
    times, checked = {name: [] for name in runs}, {name: [] for name in unoptimized}
    for turn in range(ROUNDS):
        best = (
            min((min(times[name]) for name in runs.keys() - ours.keys()), default=0) if turn else 0
        )
        for name, run in runs.items():
            with step(name):
                # A peer far behind the best cannot change a ratio, and would take most of the time.
                if not turn or name in ours or min(times[name]) < 1.5 * best:
                    times[name] += repeat(run, case.inputs, case.device)
                if name in ours:
                    timed(unoptimized[name], case.inputs, case.device)  # a first call packs weights
                    checked[name] += repeat(unoptimized[name], case.inputs, case.device)
    for name, run in runs.items():
        quartiles = statistics.quantiles(times[name] * 2, n=4, method="inclusive")
        rows[name] |= {"seconds": quartiles[1], "quartiles": quartiles[::2]}
        if name in ours:
            rows[name]["unoptimized_seconds"] = statistics.median(checked[name])
        if device == "cuda" and name != CARD:
            rows[name] |= gpu_times(name, run, case, name in ours)
    return rows


def gpu_times(name: str, run, case: Case, ours: bool) -> dict:
    """With inputs and answers on the host, and on the device alone."""

    def from_host(*inputs):
        return run(*(tensor.cuda() for tensor in inputs))[1].cpu()

    with step(name):
        host = [tensor.cpu() for tensor in case.inputs]
        row = {"host_seconds": statistics.median(repeat(from_host, host, case.device))}
    if (ours or name == "torch.compile") and wanted(f"{name} in a graph"):
        with step(f"{name} in a graph"):
            replay = peers.graphed(run, *case.inputs) if ours else run
            row["device_seconds"] = device_seconds(replay, case.inputs)
    return row


@torch.no_grad()
def gemm_rate(device: str) -> dict:
    """FLOP/s of a large product: float16 on a GPU, and float32 on a CPU's faster library."""
    size, dtype = (8192, torch.float16) if device == "cuda" else (2048, torch.float32)
    layer = torch.nn.Linear(size, size, bias=False).to(device, dtype)
    inputs = (torch.randn(size, size).to(device, dtype),)
    runs = [layer] if device == "cuda" else [layer, peers.onnx_runtime(layer, *inputs)]
    times = [t for run in runs * ROUNDS for t in repeat(run, inputs, torch.device(device))]
    return {"gemm_flops": 2 * size**3 / min(times)}
