"""The points of slowdown that following memory adds, beside MemTracker and torch.profiler."""

import argparse

from benchmarks.harness.added_points import added_points, ready_to_fork
from benchmarks.harness.workloads import WORKLOADS

# An observer that follows memory, and the same without.
_PAIRS = {
    "flopsx-memory": "flopsx",
    "torch-profiler-memory": "torch-profiler",
    "mem-tracker": "control",
}
_STEPS = range(4, 4 + 17)  # the weights are read again once in 17
_MOST_POINTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="tiny-train")
    parser.add_argument("--seconds", type=float, default=60, help="for flopsx; a sixth for a peer")
    parser.add_argument("--check", action="store_true", help=f"fail above {_MOST_POINTS} points")
    options = parser.parse_args()
    workload = ready_to_fork(options.workload)
    print("| observer | without memory | with it | points added | 95% interval |")
    print("|---" * 5 + "|")
    added = {}
    for observer, without in _PAIRS.items():
        seconds = options.seconds / (1 if "flopsx" in observer else 6)
        off, on, points, low, high = added_points(workload, without, observer, _STEPS, seconds)
        added[observer] = points
        print(f"| {observer} | {off:.3f} | {on:.3f} | {points:.1f} | {low:.1f} to {high:.1f} |")
    if options.check and (points := added["flopsx-memory"]) > _MOST_POINTS:
        raise SystemExit(f"memory adds {points:.1f} points, and may add {_MOST_POINTS}")


if __name__ == "__main__":
    main()
