"""Checks fastflow on this machine's GPU, from a checkout and offline. See docs/cuda.md."""

import argparse
import json
import time
import traceback
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from bench.gpu_check.parts import Limits, all_parts
from bench.isolated import OutOfTime
from fastflow.common.files import atomic

BAD = ("failed", "crashed", "hung")
AUTO = "fastflow auto"
RIVAL = "torch.compile"  # without it, a speed-up would be over a slow peer
MAX_ERROR = 5e-3  # of `probs`. A wrong answer meets no target.


def run_part(work, part: dict, limits: Limits) -> dict:
    """It goes on where it stopped, or starts again if it had finished."""
    found = {} if part.get("finished", True) else part["found"]
    finished = True
    try:
        work(found, limits)
    except OutOfTime:
        finished = False
    except Exception:
        found["the part itself"] = {"outcome": "failed", "output": traceback.format_exc()}
    return {"finished": finished, "at": f"{datetime.now(UTC):%FT%TZ}", "found": found}


def targets(parts: dict) -> list[dict]:
    """Each beside what was measured. It is `auto` that must meet it."""
    return [
        {
            "case": f"{name}: {cell}",
            "target": entry["target"],
            "measured": entry["measured"],
            "met": entry["measured"].get(AUTO, 0) >= entry["target"]
            and RIVAL in entry["rows"]
            and entry["rows"][AUTO]["probs_error"] <= MAX_ERROR,
        }
        for name, part in parts.items()
        for cell, entry in part["found"].items()
        if entry.get("target")
    ]


def summary(results: dict) -> str:
    lines = []
    for name, part in results["parts"].items():
        counts = Counter(entry["outcome"] for entry in part["found"].values())
        said = [f"{count} {outcome}" for outcome, count in counts.items() if outcome != "done"]
        said += [] if part["finished"] else ["unfinished: run it again"]
        lines.append(f"{name}: {', '.join(said)}")
        for key, entry in part["found"].items():
            if entry["outcome"] in BAD:
                lines.append(
                    f"  {entry['outcome']}: {', '.join([key, *entry.get('failures', ())])}"
                )
        entries = part["found"].values()
        if missing := {entry["output"] for entry in entries if entry["outcome"] == "missing"}:
            lines.append(f"  missing: {', '.join(sorted(missing))}")
    for target in results["targets"]:
        ratios = ", ".join(f"{name} {ratio:.2f}×" for name, ratio in target["measured"].items())
        verdict = "met" if target["met"] else "missed"
        lines.append(f"{target['case']}: {target['target']}× {verdict} ({ratios})")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parts = all_parts()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--part", choices=parts, help="default: each in turn, until it is finished")
    parser.add_argument("--results", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=540, help="for one run of a part")
    parser.add_argument("--timeout", type=float, default=270, help="for a test or a contender")
    parser.add_argument("--without", nargs="*", default=[], help="contenders to leave out")
    args = parser.parse_args(arguments)
    if 2 * args.timeout > args.seconds:
        parser.error("--seconds must be at least twice --timeout, or a part may never finish")

    args.results.parent.mkdir(parents=True, exist_ok=True)
    done = json.loads(args.results.read_text())["parts"] if args.results.exists() else {}
    asked = [args.part] if args.part else list(parts)
    for name in asked:
        while True:
            print(f"running {name}", flush=True)
            limits = Limits(args.timeout, time.time() + args.seconds, tuple(args.without))
            done[name] = run_part(parts[name], done.get(name, {}), limits)
            results = {"targets": targets(done), "parts": done}
            with atomic(args.results) as draft:
                draft.write_text(json.dumps(results, indent=1))
            if args.part or done[name]["finished"]:
                break
    print(summary(results))
    own = {name: done[name] for name in asked}
    failed = any(e["outcome"] in BAD for part in own.values() for e in part["found"].values())
    unfinished = not all(part["finished"] for part in own.values())
    return int(failed or unfinished or not all(target["met"] for target in targets(own)))


if __name__ == "__main__":
    raise SystemExit(main())
