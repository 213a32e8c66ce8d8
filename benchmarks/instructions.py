"""Counts the instructions of a step under callgrind, which a busy machine cannot disturb.

It settles differences that are too small to time. It does not see cache misses.
"""

import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import flopsx
from benchmarks.harness.observers import OBSERVERS, PERIODS
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.scaling import model_of

_WORKLOADS = ("tiny-infer", "tiny-ddp")
_OBSERVERS = ("control", *(name for name in OBSERVERS if name.startswith("flopsx")))
_STEPS = 4
_SIZES = (1000, 10_000)


def _run_steps() -> None:
    """Callgrind writes a file of counts at each os.getppid(), which nothing else here calls.

    Every second file is of a part that is measured.
    """
    torch.set_num_threads(1)
    workloads = [WORKLOADS[name]("cpu") for name in _WORKLOADS]
    models = [model_of(modules) for modules in _SIZES]
    gc.freeze()
    subprocess.run(
        ["callgrind_control", "--instr=on", str(os.getpid())], check=True, capture_output=True
    )
    for workload in workloads:
        for observer in _OBSERVERS:
            with OBSERVERS[observer](workload.model) as observing:
                for steps in (3, PERIODS.get(observer, _STEPS)):
                    for _ in range(steps):
                        workload.step()
                        observing.end_step()
                    os.getppid()
    flopsx.profile().start().stop()  # installs the taps
    for model in models:
        os.getppid()
        profiler = flopsx.profile(model).start()
        os.getppid()
        model(torch.ones(2, 4)).sum().backward()
        profiler.stop()
        os.getppid()
        profiler.result()
        os.getppid()


def main() -> None:
    if not shutil.which("valgrind"):
        print("\nValgrind is not installed, so instructions are not counted.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        callgrind = ["valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no"]
        callgrind += ["--dump-before=getppid", f"--callgrind-out-file={scratch}/counts"]
        program = [sys.executable, "-m", "benchmarks.instructions", "--steps"]
        subprocess.run([*callgrind, *program], check=True, env=os.environ | {"PYTHONHASHSEED": "0"})
        files = sorted(Path(scratch).glob("counts.*"), key=lambda path: int(path.suffix[1:]))
        totals = [re.findall(r"^totals: (\d+)", path.read_text(), re.M)[0] for path in files]
    counts = iter(map(int, totals[1::2]))
    print("\n| workload | observer | instructions a step | ratio |\n|---|---|---|---|")
    for workload in _WORKLOADS:
        per_step = {name: next(counts) / PERIODS.get(name, _STEPS) for name in _OBSERVERS}
        for name, count in per_step.items():
            print(f"| {workload} | {name} | {count:,.0f} | {count / per_step['control']:.3f} |")
    print("\n| modules | start, instructions | result, instructions |\n|---|---|---|")
    for modules in _SIZES:
        print(f"| {modules:,} | {next(counts):,} | {next(counts):,} |")


if __name__ == "__main__":
    _run_steps() if sys.argv[1:] == ["--steps"] else main()
