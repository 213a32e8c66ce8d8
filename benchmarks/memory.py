"""The points of slowdown that following memory adds, beside MemTracker and torch.profiler.

A plain fork, one without memory and one with it take steps in turn, and each three neighbours give
one figure.
"""

import argparse
import contextlib
import gc
import itertools
import os
import time

import numpy as np
import torch

import flopsx
from benchmarks.harness.twins import twin
from benchmarks.harness.workloads import WORKLOADS, Workload

# An observer that follows memory, and the same without.
_PAIRS = {
    "flopsx-memory": "flopsx",
    "torch-profiler-memory": "torch-profiler",
    "mem-tracker": "control",
}
_WARM_STEPS = 4
_STEPS = 17  # the weights are read again once in so many
_MOST_POINTS = 3


def _round(workload: Workload, observer: str, order: tuple[int, ...]) -> np.ndarray:
    """The slowdowns without memory and with it, and the points between them, as medians."""
    names = ("control", _PAIRS[observer], observer)
    with contextlib.ExitStack() as forks:
        steps = {at: forks.enter_context(twin(lambda: workload, names[at], "cpu")) for at in order}
        turns = [{at: steps[at]() for at in order} for _ in range(_WARM_STEPS + _STEPS)]
    plain, off, on = (np.array([turn[at] for turn in turns[_WARM_STEPS:]]) for at in range(3))
    return np.median([off / plain, on / plain, 100 * (on - off) / plain], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="tiny-train")
    parser.add_argument("--seconds", type=float, default=60, help="for flopsx; a sixth for a peer")
    parser.add_argument("--check", action="store_true", help=f"fail above {_MOST_POINTS} points")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    workload = WORKLOADS[options.workload]("cpu")
    workload.step()
    flopsx.profile(workload.model)  # imports it before the forks
    gc.collect()
    gc.freeze()
    print("| observer | without memory | with it | points added | 95% interval |")
    print("|---" * 5 + "|")
    added = {}
    for observer in _PAIRS:
        orders, rounds = itertools.cycle(itertools.permutations(range(3))), []
        deadline = time.perf_counter() + options.seconds / (1 if "flopsx" in observer else 6)
        while not rounds or time.perf_counter() < deadline:
            rounds.append(_round(workload, observer, next(orders)))
        off, on, points = np.transpose(rounds)
        redrawn = np.random.default_rng(0).choice(points, (1000, len(points))).mean(axis=1)
        low, high = np.quantile(redrawn, [0.025, 0.975])
        added[observer] = points.mean()
        print(
            f"| {observer} | {off.mean():.3f} | {on.mean():.3f} | {points.mean():.1f} | "
            f"{low:.1f} to {high:.1f} |"
        )
    if options.check and (points := added["flopsx-memory"]) > _MOST_POINTS:
        raise SystemExit(f"memory adds {points:.1f} points, and may add {_MOST_POINTS}")


if __name__ == "__main__":
    main()
