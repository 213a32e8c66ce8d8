"""The cost of every="auto" over a long run, against a plain fork that takes steps in turn."""

import argparse
import gc
import os
import time

import numpy as np
import torch

import flopsx
from benchmarks.harness.twins import twin
from benchmarks.harness.workloads import WORKLOADS, Workload, tiny

_BLOCK = 50  # steps, whose sums are compared since only some of them are observed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="tiny-infer")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    flopsx.profile(tiny("cpu", train=True).model)  # imports both before the forks

    def make() -> Workload:
        workload = WORKLOADS[options.workload]("cpu")
        workload.step()
        gc.collect()
        gc.freeze()
        return workload

    ratios: list[float] = []
    for order in (1, -1):  # the fork that is made first may be a little faster all its life
        first, second = ("control", "flopsx-auto")[::order]
        with twin(make, first, "cpu") as one, twin(make, second, "cpu") as other:
            one(), other()
            deadline = time.perf_counter() + options.seconds / 2
            while time.perf_counter() < deadline:
                plain, auto = np.sum([(one(), other()) for _ in range(_BLOCK)], axis=0)[::order]
                ratios.append(auto / plain)
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    print(
        f'\nevery="auto" on {options.workload}: {median:.3f} in the median of {len(ratios)} blocks '
        f"of {_BLOCK} steps (middle half {low:.3f} to {high:.3f})"
    )


if __name__ == "__main__":
    main()
