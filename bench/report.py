"""Ratios, tables and plots from the suite's measurements."""

import math
from dataclasses import asdict

from matplotlib.figure import Figure

from bench.cells import CARD, Cell
from bench.tables import markdown

AXES = {"nfe": "evaluations", "n": "draws", "images": "images", "state": "state width"}


def is_ours(name: str) -> bool:
    return name.startswith("fastflow")


def compare(cell: Cell, rows: dict, run: dict) -> dict:
    """Add what follows from the times."""
    best = min(
        (row["seconds"] for name, row in rows.items() if not is_ours(name)), default=math.nan
    )
    for name, row in rows.items():
        row["ratio"] = best / row["seconds"]
        row["draws_per_second"] = cell.images * cell.n / row["seconds"]
        if "unoptimized_seconds" in row:
            row["unoptimized_ratio"] = best / row["unoptimized_seconds"]
        if name != CARD and "gemm_flops" in run:
            row["gemm_share"] = cell.flops / row["seconds"] / run["gemm_flops"]
    return rows


def _label(cell: dict) -> list[str]:
    return [f"{cell['images']:,}", f"{cell['n']:,}", str(cell["nfe"]), str(cell["state"])]


def tables(run: dict) -> str:
    """Ours in each cell, then every contender's ratio."""
    columns = {
        "ratio": ("Ratio", "{:.2f}×"),
        "unoptimized_ratio": ("Without `optimize`", "{:.2f}×"),
        "gemm_share": ("Of GEMM rate", "{:.0%}"),
        "probs_error": ("Error", "{:.0e}"),
        "peak_mb": ("Peak MB", "{:.0f}"),
        "first_call_s": ("First call, s", "{:.2f}"),
    }
    times = {"seconds": "ms", "device_seconds": "Device ms", "host_seconds": "From host, ms"}
    # A CPU's times say little about another CPU, so only ratios are shown.
    times = times if any("host_seconds" in row for row in run["cells"][0]["rows"].values()) else {}
    ours, everyone = [], []
    peers = [name for name in run["cells"][0]["rows"] if not is_ours(name)]
    for entry in run["cells"]:
        rows, label = entry["rows"], _label(entry["cell"])
        for name in filter(is_ours, rows):
            row = rows[name]
            cells = [
                form.format(row[key]) if key in row else "" for key, (_, form) in columns.items()
            ]
            cells += [f"{1000 * row[key]:.3g}" if key in row else "" for key in times]
            ours.append([*label, name.removeprefix("fastflow "), *cells])
        everyone.append([*label, *(f"{rows[p]['ratio']:.2g}" if p in rows else "" for p in peers)])
    axes = ["Images", "Draws", "NFE", "State"]
    header = [*axes, "Backend", *(title for title, _ in columns.values()), *times.values()]
    machine = ", ".join(f"{key} {value}" for key, value in run["machine"].items())
    parts = [machine, markdown(header, ours), markdown([*axes, *peers], everyone)]
    parts += [
        f"{name} {failure['outcome']} in {Cell(**entry['cell'])}"
        for entry in run["cells"]
        for name, failure in entry["failures"].items()
    ]
    return "\n\n".join(parts) + "\n"


def plot(run: dict, path) -> None:
    """Latency and throughput along each axis."""
    cells = run["cells"]
    base = next(entry["cell"] for entry in cells if entry["cell"]["n"] == 1) | {
        "n": asdict(Cell())["n"]
    }
    figure = Figure(figsize=(13, 6), layout="constrained")
    panels = figure.subplots(2, len(AXES), sharex="col")
    for (axis, title), (latency, throughput) in zip(AXES.items(), panels.T, strict=True):
        along = [entry for entry in cells if entry["cell"] | {axis: base[axis]} == base]
        along.sort(key=lambda entry: entry["cell"][axis])
        ticks = [entry["cell"][axis] for entry in along]
        for name in (name for name in cells[0]["rows"] if name != CARD):
            style = (
                {"marker": "o", "linewidth": 2.5} if is_ours(name) else {"marker": ".", "ls": "--"}
            )
            failed = dict.fromkeys(("seconds", "draws_per_second"), math.nan)
            rows = [entry["rows"].get(name, failed) for entry in along]
            latency.loglog(ticks, [1000 * row["seconds"] for row in rows], label=name, **style)
            throughput.loglog(ticks, [row["draws_per_second"] for row in rows], **style)
        throughput.set_xticks(ticks, map(str, ticks))
        throughput.set_xticks([], minor=True)
        throughput.set_xlabel(title)
    panels[0, 0].set_ylabel("milliseconds a call")
    panels[1, 0].set_ylabel("draws a second")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.suptitle(f"sample_features on {run['machine']['device']}")
    figure.savefig(path, dpi=80)
