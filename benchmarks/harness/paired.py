"""Times one observer on one workload against plain torch, and prints the figures as JSON.

A plain and an observed fork take steps in turn, and each two neighbouring steps give one ratio.
A round is the life of two such forks.
"""

import contextlib
import functools
import gc
import json
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flopsx
from benchmarks.harness.observers import OBSERVERS, PERIODS
from benchmarks.harness.twins import MakeWorkload, twin
from benchmarks.harness.workloads import DISTRIBUTED, WORKLOADS, Workload, tiny

_WARM_STEPS = 4
_FEWEST_PAIRS = 5
_PAIRS_PER_ROUND = 40  # torch.profiler keeps tens of MB for each step

# Seconds, by pair, by place in the observer's period, and plain or observed.
_Round = np.ndarray


def _round(make: MakeWorkload, observer: str, device: str, seconds: float, flip: bool) -> _Round:
    period = PERIODS.get(observer, 1)
    order = -1 if flip else 1
    with contextlib.ExitStack() as forks:
        steps = [
            forks.enter_context(twin(make, name, device)) for name in ("control", observer)[::order]
        ]
        for step in steps * _WARM_STEPS:
            step()
        pairs: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        while len(pairs) < _PAIRS_PER_ROUND and (
            len(pairs) < _FEWEST_PAIRS or time.perf_counter() < deadline
        ):
            pairs += [[step() for step in steps][::order] for _ in range(period)]
    return np.array(pairs).reshape(-1, period, 2)


def _slowdown(rounds: list[_Round]) -> float:
    """The median ratio at each place in the period, averaged over the period."""
    pairs = np.concatenate(rounds)
    return float(np.median(pairs[..., 1] / pairs[..., 0], axis=0).mean())


def _interval(rounds: list[_Round]) -> list[float]:
    """Draws rounds as well as pairs, since a fork may be a little fast or slow all its life."""
    draws = np.random.default_rng(0)

    def redrawn() -> list[_Round]:
        chosen = (rounds[index] for index in draws.integers(len(rounds), size=len(rounds)))
        return [draws.choice(each, len(each)) for each in chosen]

    return list(np.quantile([_slowdown(redrawn()) for _ in range(1000)], [0.025, 0.975]))


def _count_ops(workload: Workload) -> int:
    with flopsx.profile(workload.model) as profiler:
        workload.step()
    flopsx.uninstall()
    return sum(op.calls for op in profiler.result().ops)


def _stated_share(workload: Workload) -> float | None:
    """The part of an observed step that `overhead_seconds` says is flopsx's."""
    with flopsx.profile(workload.model, skip=2, every=2) as profiler:
        for _ in range(400):
            workload.step()
            profiler.step()
    flopsx.uninstall()
    profile = profiler.result()
    return profile.overhead_seconds and profile.overhead_seconds / profile.wall_seconds


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _report_cost(workload: Workload, observer: str) -> dict[str, Any]:
    """For ten steps: the memory that observing them adds, and the time to a printed report."""
    before = _resident_bytes()
    with OBSERVERS[observer](workload.model) as observing:
        for _ in range(10):
            workload.step()
            observing.end_step()
        started = time.perf_counter()
        if observing.report:
            observing.report()
        return {
            "report_seconds": time.perf_counter() - started if observing.report else None,
            "memory_bytes": _resident_bytes() - before,
        }


def compare(workload_name: str, observer: str, device: str, seconds: float) -> dict[str, Any]:
    @functools.cache
    def make() -> Workload:
        torch.manual_seed(0)
        workload = WORKLOADS[workload_name](device)
        for _ in range(3):
            workload.step()
        gc.collect()
        gc.freeze()  # a full collection of everything imported would land in a random step
        return workload

    # Neither CUDA nor a process group survives a fork, so there each fork makes its own workload.
    if device == "cpu":
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        model = tiny(device, train=True).model if workload_name in DISTRIBUTED else make().model
        # Imports are part of neither an observer's time nor its memory.
        flopsx.profile(model)
        if not observer.startswith("flopsx"):
            with OBSERVERS[observer](model):
                pass
    rounds: list[_Round] = []
    deadline = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < deadline:
        left = deadline - time.perf_counter()
        rounds.append(_round(make, observer, device, left, flip=len(rounds) % 2 == 1))

    extras = _report_cost(make(), observer)
    ops = _count_ops(make())
    if observer == "flopsx" and workload_name.startswith("tiny"):
        extras["stated_share"] = _stated_share(make())
    plain = np.concatenate(rounds)[..., 0]
    slowdown, baseline = _slowdown(rounds), float(np.median(plain))
    return extras | {
        "workload": workload_name,
        "observer": observer,
        "pairs": plain.size,
        "slowdown": slowdown,
        "interval": _interval(rounds),
        "step_seconds": baseline,
        "ops": ops,
        "nanoseconds_per_op": (slowdown - 1) * baseline / ops * 1e9,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        figures = compare(sys.argv[1], sys.argv[2], sys.argv[3], float(sys.argv[4]))
    print(json.dumps(figures))
