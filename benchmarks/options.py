"""The points of slowdown that `timeline=10` or `lines=True` adds to a profile of a tiny model.

The thread that samples lines slows all the forks, so its share of a core is separate.
"""

import argparse
import itertools
import time

import flopsx
from benchmarks.harness.added_points import added_points, ready_to_fork
from benchmarks.harness.workloads import Workload

_STEPS = range(25, 65)  # the timeline's ring has gone round by then
_MOST_POINTS = {"timeline": 3, "lines": 0.5}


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
    print(f"| option | workload | slowdown without | points added | 95% interval |\n{'|---' * 5}|")
    is_over = False
    for option, name in itertools.product(options.options, ("tiny-infer", "tiny-train")):
        workload = ready_to_fork(name)
        added = added_points(workload, "flopsx", f"flopsx-{option}", _STEPS, options.seconds)
        figures = f"{added.off:.3f} | {added.points:.1f} | {added.low:.1f} to {added.high:.1f}"
        print(f"| {option} | {name} | {figures} |")
        is_over |= added.points >= _MOST_POINTS[option]
    if "lines" in options.options:
        print(f"The thread that samples lines takes {_sampler_share(workload):.2%} of a core.")
    if options.check and is_over:
        raise SystemExit("an option adds more points than it may")


if __name__ == "__main__":
    main()
