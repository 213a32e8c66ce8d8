"""Compares the overhead of flopsx and its peers, each in a process of its own."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness.observers import OBSERVERS
from benchmarks.harness.workloads import WORKLOADS

# The most that a slowdown may be, by observer and workload.
LIMITS = {
    "flopsx": {
        "tiny-infer": 1.04,
        "tiny-ddp": 1.05,
        "tiny-infer-compiled": 1.05,
        "tiny-train-compiled": 1.05,
        "gpt2-infer": 1.01,
        "gpt2-train": 1.01,
        "compute-bound": 1.02,
        "launch-bound": 1.25,
    },
    **{
        f"flopsx-{mode}": {"tiny-infer": 1.01, "tiny-ddp": 1.01}
        for mode in ("every-20", "stopped", "uninstalled")
    },
}
_YARDSTICKS = ("control", "python-hooks")
_ROOT = Path(__file__).parent.parent
# Otherwise glibc may or may not hand a step's gradients back to the kernel, by chance of the heap's
# layout, and the page faults of fetching them again outweigh any observer.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**36), "MALLOC_MMAP_MAX_": "0"}
_CPU_WORKLOADS = ["tiny-infer", "tiny-ddp", "tiny-fsdp", "gpt2-infer", "gpt2-train"]
_COMPILED_WORKLOADS = ["tiny-infer-compiled", "tiny-train-compiled"]
# The others would change what is compiled.
_COMPILED_OBSERVERS = ("control", "flopsx", "torch-profiler")
_GPU_WORKLOADS = ["compute-bound", "launch-bound"]
# benchmarks.memory has the peers that follow memory, and benchmarks.auto needs longer runs.
_ELSEWHERE = ("torch-profiler-memory", "mem-tracker", "flopsx-auto", "flopsx-lines")
_CPU_OBSERVERS = [each for each in OBSERVERS if each not in _ELSEWHERE]
_THE_REST = (
    "auto",
    "device",
    "memory",
    "steps",
    "options",
    "scaling",
    "true_times",
    "harness.large_model",
    "html_page",
    "merge",
    "start",
    "prediction",
    "instructions",
)
_GPU_OBSERVERS = ["control", "flopsx", "flopsx-modules", "python-hooks"]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--observers", nargs="+", choices=OBSERVERS)
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        help="for each comparison; six times that for one with a limit, the control and the hooks",
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="also draw a chart, with matplotlib")
    parser.add_argument("--check", action="store_true", help="fail if flopsx misses a limit")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.everything = on_cpu and not options.workloads and not options.observers
    options.workloads = options.workloads or (
        _CPU_WORKLOADS + _COMPILED_WORKLOADS if on_cpu else _GPU_WORKLOADS
    )
    options.observers = options.observers or (_CPU_OBSERVERS if on_cpu else _GPU_OBSERVERS)
    if "deepspeed" in options.observers and not importlib.util.find_spec("deepspeed"):
        print("DeepSpeed is not installed, and is left out.", file=sys.stderr)
        options.observers.remove("deepspeed")
    return options


def _needs_precision(workload: str, observer: str) -> bool:
    return workload in LIMITS.get("flopsx" if observer in _YARDSTICKS else observer, {})


def _compare(workload: str, observer: str, options: argparse.Namespace) -> dict[str, Any]:
    arguments = [
        workload,
        observer,
        options.device,
        str(options.seconds * (6 if _needs_precision(workload, observer) else 1)),
    ]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.harness.paired", *arguments],
        cwd=_ROOT,
        env=os.environ | _STEADY_HEAP,
        capture_output=True,
        text=True,
        check=False,
    )
    if run.returncode != 0:
        sys.exit(f"{observer} on {workload} failed:\n{run.stderr[-4000:]}")
    return json.loads(run.stdout.splitlines()[-1])


def _stated(figures: dict[str, Any]) -> str:
    """`overhead_seconds` against the measured cost, where that is known well enough."""
    if not figures.get("stated_share") or figures["interval"][0] < 1.02:
        return ""
    return f"{figures['stated_share'] / (1 - 1 / figures['slowdown']):.2f}"


def _row(figures: dict[str, Any], verdict: str) -> str:
    low, high = figures["interval"]
    report = figures["report_seconds"]
    cells = [
        figures["observer"],
        f"{figures['slowdown']:.3f}",
        f"{low:.3f} to {high:.3f}",
        str(figures["pairs"]),
        f"{figures['nanoseconds_per_op']:,.0f}",
        "" if report is None else f"{report * 1e3:,.0f}",
        f"{figures['memory_bytes'] / 1e6:.1f}",
        _stated(figures),
        verdict,
    ]
    return f"| {' | '.join(cells)} |"


def _run_the_rest() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "table")
        compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-pthread", "-Icsrc"]
        subprocess.run([*compiler, "benchmarks/table.cpp", "-o", table], cwd=_ROOT, check=True)
        subprocess.run([table], check=True)
    for name in _THE_REST:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        subprocess.run(command, cwd=_ROOT, env=os.environ | _STEADY_HEAP, check=True)


def main() -> int:
    options = _parse()
    results, missed = [], False
    for workload in options.workloads:
        for observer in options.observers:
            if options.everything and observer.startswith("flopsx-") and "tiny" not in workload:
                continue  # the other modes could not be told from the control there
            if workload in _COMPILED_WORKLOADS and not observer.startswith(_COMPILED_OBSERVERS):
                continue
            figures = _compare(workload, observer, options)
            if not results or results[-1]["workload"] != workload:
                print(
                    f"\n{workload}: {figures['step_seconds'] * 1e3:.2f} ms and {figures['ops']:,} "
                    "ops a step\n\n| observer | slowdown | 95% interval | pairs | ns per op | "
                    f"report, ms | memory, MB | stated / true | limit |\n{'|---' * 9}|"
                )
            verdict = ""
            if limit := LIMITS.get(observer, {}).get(workload):
                missed |= figures["slowdown"] > limit
                verdict = f"{limit}, {'met' if figures['slowdown'] <= limit else 'MISSED'}"
            print(_row(figures, verdict), flush=True)
            results.append(figures)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        from benchmarks.harness.chart import draw

        draw(results, options.chart)
    if options.everything:
        _run_the_rest()
    return int(missed and options.check)


if __name__ == "__main__":
    sys.exit(main())
