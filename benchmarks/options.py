"""The points of slowdown that `timeline=10` or `lines=True` adds to a profile of a tiny model.

A plain fork, a profiled one and one with the option take steps in turn, and each three neighbours
give one figure. The thread that samples lines slows all three, so its share of a core is separate.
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

_WARM_STEPS = 25  # the ring has gone round by then
_STEPS = 40
_MOST_POINTS = {"timeline": 3, "lines": 0.5}


def _round(workload: Workload, order: tuple[str, ...]) -> np.ndarray:
    """The slowdown without the timeline and the points that it adds, as medians."""
    with contextlib.ExitStack() as forks:
        steps = {name: forks.enter_context(twin(lambda: workload, name, "cpu")) for name in order}
        turns = [{name: steps[name]() for name in order} for _ in range(_WARM_STEPS + _STEPS)]
    plain, off, on = (
        np.array([turn[name] for turn in turns[_WARM_STEPS:]]) for name in sorted(order)
    )
    return np.median([off / plain, 100 * (on - off) / plain], axis=1)


def _sampler_share(workload: Workload) -> float:
    """The first second has more samples, so it is left out."""
    with flopsx.profile(workload.model, lines=True) as profiler:
        for seconds in (2, 10):
            began, others = time.perf_counter(), time.process_time() - time.thread_time()
            while time.perf_counter() < began + seconds:
                workload.step()
                profiler.step()
    return (time.process_time() - time.thread_time() - others) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("options", nargs="*", default=list(_MOST_POINTS), metavar="timeline|lines")
    parser.add_argument("--seconds", type=float, default=60, help="for each workload")
    parser.add_argument("--check", action="store_true", help=f"fail at {_MOST_POINTS} points")
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"| option | workload | slowdown without | points added | 95% interval |\n{'|---' * 5}|")
    is_over = False
    for option, name in itertools.product(options.options, ("tiny-infer", "tiny-train")):
        workload = WORKLOADS[name]("cpu")
        workload.step()
        flopsx.profile(workload.model)  # imports it before the forks
        gc.collect()
        gc.freeze()
        observers = ("control", "flopsx", f"flopsx-{option}")
        orders, rounds = itertools.cycle(itertools.permutations(observers)), []
        deadline = time.perf_counter() + options.seconds
        while not rounds or time.perf_counter() < deadline:
            rounds.append(_round(workload, next(orders)))
        slowdowns, points = np.transpose(rounds)
        redrawn = np.random.default_rng(0).choice(points, (1000, len(points))).mean(axis=1)
        low, high = np.quantile(redrawn, [0.025, 0.975])
        figures = f"{slowdowns.mean():.3f} | {points.mean():.1f} | {low:.1f} to {high:.1f}"
        print(f"| {option} | {name} | {figures} |")
        is_over |= points.mean() >= _MOST_POINTS[option]
    if "lines" in options.options:
        print(f"The thread that samples lines takes {_sampler_share(workload):.2%} of a core.")
    if options.check and is_over:
        raise SystemExit("an option adds more points than it may")


if __name__ == "__main__":
    main()
