"""Measures the points of slowdown that an option adds to an observer.

A plain fork, one without the option and one with it take steps in turn, and each three neighbours
give one figure.
"""

import contextlib
import gc
import itertools
import os
import time
from typing import NamedTuple

import numpy as np
import torch

import flopsx
from benchmarks.harness.twins import twin
from benchmarks.harness.workloads import WORKLOADS, Workload


class Added(NamedTuple):
    """The slowdowns without the option and with it, their difference, and its 95% interval."""

    off: float
    on: float
    points: float
    low: float
    high: float


def ready_to_fork(name: str) -> Workload:
    """Returns a workload that has taken a step, with this process pinned to one core."""
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    workload = WORKLOADS[name]("cpu")
    workload.step()
    flopsx.profile(workload.model)  # imports it before the forks
    gc.collect()
    gc.freeze()
    return workload


def added_points(workload: Workload, off: str, on: str, steps: range, seconds: float) -> Added:
    """Compares two observers. Of each fork's steps, those in `steps` count."""
    names = ("control", off, on)

    def medians(order: tuple[int, ...]) -> np.ndarray:
        with contextlib.ExitStack() as forks:
            step = {
                at: forks.enter_context(twin(lambda: workload, names[at], "cpu")) for at in order
            }
            turns = [{at: step[at]() for at in order} for _ in range(steps.stop)]
        plain, lower, upper = (np.array([turns[n][at] for n in steps]) for at in range(3))
        return np.median([lower / plain, upper / plain, 100 * (upper - lower) / plain], axis=1)

    orders, rounds = itertools.cycle(itertools.permutations(range(3))), []
    deadline = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < deadline:
        rounds.append(medians(next(orders)))
    points = np.transpose(rounds)[2]
    redrawn = np.random.default_rng(0).choice(points, (1000, len(points))).mean(axis=1)
    return Added(*np.mean(rounds, axis=0), *np.quantile(redrawn, [0.025, 0.975]))
