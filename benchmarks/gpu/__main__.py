"""Holds each source of GPU times against torch.profiler and hooks, for truth and for cost."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, and forks need not each do so

import flopsx
from benchmarks.gpu.trial import COMPARISONS, Trial
from benchmarks.gpu.verdicts import ResultTables, Verdict, passes, summary
from benchmarks.gpu.workloads import WORKLOADS

# What a workload takes beside its comparisons: starting processes, warming up and class times.
_SETUP_SECONDS = 40
_LONGEST_COMPARISON = 4


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at small sizes")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--seconds", type=float, default=300, help="for all of it (default: 300)")
    add("--output", type=Path, default=Path("build"), help="the folder for gpu.md and gpu.json")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    deadline = time.monotonic() + options.seconds
    is_rehearsal = options.device == "cpu"
    options.output.mkdir(parents=True, exist_ok=True)
    flopsx.profile  # noqa: B018, loads the extension, so that the processes do not all build it
    versions = {"flopsx": flopsx.__version__, "torch": torch.__version__}
    text = "# " + ", ".join(f"{name} {version}" for name, version in versions.items())
    if is_rehearsal:
        text += "\n\nA rehearsal on the CPU, at small sizes. Its passes and misses mean nothing."
    print(text, flush=True)
    longest = 0 if is_rehearsal else _LONGEST_COMPARISON
    results, verdicts, setup = [], list[Verdict](), float(_SETUP_SECONDS)
    for index, workload in enumerate(options.workloads):
        started = time.monotonic()
        share = (deadline - started) / (len(options.workloads) - index)
        seconds = min(max(0, share - setup) / COMPARISONS, longest)
        # One that hangs may take some of the others' time, but not all.
        last = min(deadline, started + 2 * share)
        figures = Trial(workload, options.device, is_rehearsal, seconds, last).run()
        setup = max(_SETUP_SECONDS, time.monotonic() - started - COMPARISONS * seconds)
        sheet = ResultTables(figures)
        print(sheet.text, flush=True)
        text += f"\n{sheet.text}"
        verdicts += sheet.verdicts
        results.append(asdict(figures) | {"verdicts": [each._asdict() for each in sheet.verdicts]})
        (options.output / "gpu.md").write_text(f"{text}\n{summary(verdicts)}\n")
        (options.output / "gpu.json").write_text(json.dumps(versions | {"workloads": results}))
    print(f"{summary(verdicts)}\n\nSaved in {options.output}: gpu.md and gpu.json.")
    has_failed = any(each["failures"] for each in results)
    return int(has_failed or not (is_rehearsal or passes(verdicts)))


if __name__ == "__main__":
    sys.exit(main())
