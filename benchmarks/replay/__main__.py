"""Replays each trace of a folder through the simulated device and the stand-in for CUPTI.

The live profiler sees the trace's ops, launches, streams and kernels at their recorded times, on
one thread. With kernel records, each op's time and the busy time must equal the trace reader's.
With events, the error is the sum of the differences from the kernel times, over the sum of those
times. An event is taken to cost the device nothing, and collectives are left out.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import flopsx
from benchmarks.replay.player import Player
from benchmarks.replay.recorded import Recorded, read
from tests.device.simulator import Simulator

_NANOSECOND = 1e-9
_STEPS = 8
_TITLES = (
    *("trace", "GPU busy", "kernel records", "error by module", "by op", "by op, first step"),
    *("time with a rate", "its error", "events an op"),
)


def _prepare(sim: Any, recorded: Recorded, timing: str) -> Player:
    sim.reset()
    sim.share_clock()
    sim.complete_late()
    sim.launches_take(0, recorded.latency)
    return Player(sim, recorded, times_graphs=timing == "events")


def _key(player: Player, op: Any) -> tuple[Any, ...]:
    return *player.places.get(op.module, (None, "forward")), player.names.get(op.name, op.name)


def record_mismatches(sim: Any, recorded: Recorded, trace: Any) -> list[str]:
    player = _prepare(sim, recorded, "kernels")
    with flopsx.profile(player.model, timing="kernels") as profiler:
        player.begin()
        player.play()
        sim.idle(0)
    live = profiler.result()
    differences: Counter[Any] = Counter()
    # The reader gives the whole backlog one name, and a live profile would never have seen it.
    for sign, ops in ((1, live.ops), (-1, trace.ops)):
        for op in ops:
            key = _key(player, op) if sign == 1 else (op.module, op.phase, op.name)
            is_unowned = key[:2] == (None, "forward") and key[2].startswith("kernel::")
            differences["no op" if is_unowned else key] += sign * (op.kernel_seconds or 0.0)
    busy = [each.total.all_phases.busy_seconds or 0.0 for each in (live, trace)]
    differences["busy"] = busy[0] - busy[1]
    return [f"{key}: {each:+.9f} s" for key, each in differences.items() if abs(each) > _NANOSECOND]


def _error(found: Counter[Any], right: Counter[Any]) -> str:
    wrong = sum(abs(found[key] - right[key]) for key in {*found, *right})
    return f"{wrong / right.total():.0%}" if right.total() else "none"


def event_errors(sim: Any, recorded: Recorded) -> list[str]:
    """Plays the trace as several steps. Its backlog comes in the skipped step before each."""
    by_module: Counter[Any] = Counter()
    by_op: Counter[Any] = Counter()
    for call in recorded.calls:
        seconds = sum(each.end - each.start for each in call.work if not each.is_collective) / 1e3
        by_module[call.place] += seconds
        if call.row:
            key = *call.place, call.row.label.name
            by_op[key] += seconds
    player = _prepare(sim, recorded, "events")
    windows, records = [], 0
    with flopsx.profile(player.model, timing="events", skip=1, every=2) as profiler:
        for _ in range(_STEPS):
            player.begin()
            profiler.step()
            records = sim.count("records")
            player.play()
            records = sim.count("records") - records
            profiler.step()
            windows.append(profiler.window())
    first: Counter[Any] = Counter()
    last: Counter[Any] = Counter()
    for found, window in ((first, windows[0]), (last, windows[-1])):
        for op in (each for each in window.ops if each.name in player.names):
            found[_key(player, op)] += op.device_seconds or 0.0
    costs = {}
    for op in (each for each in windows[-1].ops if each.name in player.names):
        key = _key(player, op)
        costs[key] = costs[key] + op.cost if key in costs else op.cost
    rated = Counter({key: last[key] for key in costs if costs[key].flops_per_second is not None})
    in_rated = Counter({key: by_op[key] for key in rated})
    modules = Counter(
        {
            place: windows[-1][name].forward.device_seconds or 0.0
            for name, place in player.places.items()
        }
    )
    share = f"{in_rated.total() / by_op.total():.0%}" if by_op.total() else "none"
    return [
        *(_error(modules, by_module), _error(last, by_op), _error(first, by_op)),
        *(share, _error(rated, in_rated), f"{records / max(1, len(recorded.calls)):.2f}"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a part of the names of the traces to replay")
    options = parser.parse_args()
    sim, faults = Simulator("sim"), []
    print(f"| {' | '.join(_TITLES)} |\n{'|---' * len(_TITLES)}|")
    for path in sorted(options.folder.rglob("*.json*")):
        if options.only not in path.name or path.name == "expected.json":
            continue
        trace = flopsx.load(path)
        if not (busy := trace.total.all_phases.busy_seconds):
            continue
        recorded = read(path)
        mismatches = record_mismatches(sim, recorded, trace) + sim.violations()
        cells = [f"{busy / trace.wall_seconds:.0%}", "DIFFER" if mismatches else "equal"]
        cells += event_errors(sim, recorded)
        print(f"| {path.name.split('.')[0]} | {' | '.join(cells)} |", flush=True)
        faults += [f"{path.name}: {each}" for each in (mismatches + sim.violations())[:5]]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
