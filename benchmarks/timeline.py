"""The points of slowdown that `timeline=10` adds to a profile, on the tiny workloads.

A plain, a profiled and a traced fork take steps in turn, and each three neighbours give one figure.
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

_OBSERVERS = ("control", "flopsx", "flopsx-timeline")
_WARM_STEPS = 25  # the ring has gone round by then
_STEPS = 40
_MOST_POINTS = 3


def _round(workload: Workload, order: tuple[str, ...]) -> np.ndarray:
    """The slowdown without the timeline and the points that it adds, as medians."""
    with contextlib.ExitStack() as forks:
        steps = {name: forks.enter_context(twin(lambda: workload, name, "cpu")) for name in order}
        turns = [{name: steps[name]() for name in order} for _ in range(_WARM_STEPS + _STEPS)]
    plain, off, on = (np.array([turn[name] for turn in turns[_WARM_STEPS:]]) for name in _OBSERVERS)
    return np.median([off / plain, 100 * (on - off) / plain], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timeline", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each workload")
    parser.add_argument("--check", action="store_true", help=f"fail at {_MOST_POINTS} points")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print("| workload | slowdown without | points added | 95% interval |\n|---|---|---|---|")
    worst = 0.0
    for name in ("tiny-infer", "tiny-train"):
        workload = WORKLOADS[name]("cpu")
        workload.step()
        flopsx.profile(workload.model)  # imports it before the forks
        gc.collect()
        gc.freeze()
        orders, rounds = itertools.cycle(itertools.permutations(_OBSERVERS)), []
        deadline = time.perf_counter() + options.seconds
        while not rounds or time.perf_counter() < deadline:
            rounds.append(_round(workload, next(orders)))
        slowdowns, points = np.transpose(rounds)
        redrawn = np.random.default_rng(0).choice(points, (1000, len(points))).mean(axis=1)
        low, high = np.quantile(redrawn, [0.025, 0.975])
        print(
            f"| {name} | {slowdowns.mean():.3f} | {points.mean():.1f} | {low:.1f} to {high:.1f} |"
        )
        worst = max(worst, points.mean())
    if options.check and worst >= _MOST_POINTS:
        raise SystemExit(f"the timeline adds {worst:.1f} points, and may add {_MOST_POINTS}")


if __name__ == "__main__":
    main()
