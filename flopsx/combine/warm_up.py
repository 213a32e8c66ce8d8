"""Detects a warm-up step, and removes warm-up, stall and backlog time from a profile."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from flopsx.result.cost import PHASES
from flopsx.result.environment import BACKLOG
from flopsx.result.metrics import METRICS, device_seconds_of
from flopsx.result.parts.lines import summed_lines
from flopsx.result.steps import Excess, StepTimes, WarmUp
from flopsx.result.tables import module_names, node_table, tree_of

_Profile = TypeVar("_Profile", bound=Any)
_HOST = "host_seconds"
_ON_DEVICE = [
    name
    for name, each in METRICS.items()
    if each.unit == "seconds" and name not in (_HOST, "predicted_seconds")
]


# A warm-up step takes twice the median of the later steps, and longer than their slow ones too. It
# also loses more than a scheduler's time slice.
_LEAST_RATIO, _LEAST_RATIO_TO_P90, _LEAST_SECONDS = 2, 1.5, 0.02
_LEAST_LATER_STEPS = 2
_MOST_EXCESSES = 256

# The seconds on the host and on the device, by module, phase and op. No op means the module's own.
Times = defaultdict[tuple[str | None, str, str | None], list[float]]


def relative_work(first_macs: int, all_macs: int, later_steps: int) -> float:
    """Return the first step's work as a multiple of a later step's. It is high for a prompt."""
    later_macs = all_macs - first_macs
    return first_macs * later_steps / later_macs if first_macs and later_macs > 0 else 1.0


def is_warm_up(seconds: float, later: StepTimes, work: float) -> bool:
    """`work` is the first step's `relative_work()`."""
    least = max(
        _LEAST_RATIO * later.median, _LEAST_RATIO_TO_P90 * later.p90, later.median + _LEAST_SECONDS
    )
    return later.count >= _LEAST_LATER_STEPS and seconds >= least * max(1.0, work)


def excesses_of(in_first: Times, in_all: Times, share: float) -> tuple[Excess, ...]:
    """`share` is the part of the later steps' time that the first step should have taken."""
    excesses = {
        key: [
            max(0.0, own - share * (all_ - own))
            for own, all_ in zip(pair, in_all[key], strict=True)
        ]
        for key, pair in in_first.items()
    }
    kept = heapq.nlargest(_MOST_EXCESSES, excesses, key=lambda key: max(excesses[key]))
    # An op's excess is part of its module's, which must then be listed too.
    keys = dict.fromkeys([*kept, *((module, phase, None) for module, phase, _ in kept)])
    listed = [Excess(*key, *excesses[key]) for key in keys if any(excesses.get(key, ()))]
    others = [pair for key, pair in excesses.items() if key[2] is None and key not in keys]
    rest = [Excess(None, None, None, *map(sum, zip(*others, strict=True)))] if others else []
    return (*listed, *rest)


def steady_part_of(profile: _Profile) -> _Profile:
    """Return the profile that rates, findings and comparisons are based on."""
    if profile.warm_up and profile.wall_seconds is not None:
        # The lines of a warm-up are all of that step's, so a usual step's are put in their place.
        steps, profile = profile.steps, without_extra_time(profile, profile.warm_up)
        if profile.lines and steps > 1:
            lines = (x._replace(seconds=x.seconds * steps / (steps - 1)) for x in profile.lines)
            profile = replace(profile, lines=tuple(lines))
    return _without_backlog(profile)


def _without_backlog(profile: _Profile) -> _Profile:
    """Leave out the work that was launched before a trace began, and the time until it ended."""
    if not (profile.trace and profile.trace.backlog_seconds):
        return profile
    lost, run, table = profile.trace.backlog_seconds, profile.run, node_table(profile.total)
    kernels = sum(op.kernel_seconds or 0.0 for op in profile.ops if op.family == BACKLOG)
    for metric, seconds in (("kernel", kernels), ("busy", profile.trace.backlog_busy_seconds)):
        outside, *others = table[name := f"own.forward.{metric}_seconds"]
        table[name] = [max(0.0, (outside or 0.0) - seconds), *others]
    shorter: _Profile = replace(
        profile,
        total=tree_of(table),
        ops=tuple(op for op in profile.ops if op.family != BACKLOG),
        collectives=tuple(row for row in profile.collectives if row.name != BACKLOG),
        wall_seconds=max(0.0, (profile.wall_seconds or 0.0) - lost),
        run=run and run.shortened(lost),
    )
    return shorter


def without_extra_time(profile: _Profile, warm_up: WarmUp) -> _Profile:
    """Return a profile without the extra time of a warm-up or of stalls. Its counts stay."""
    listed = {each[:3]: each[3:] for each in warm_up.excesses}
    table: dict[str, Sequence[Any]] = node_table(profile.total)
    names = module_names(table)
    # The times of each op and module on the host and on the device.
    times: defaultdict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for row in (*profile.ops, *profile.collectives):
        pair = times[row.module, row.phase, row.name]
        pair[0] += row.host_seconds or 0.0
        pair[1] += device_seconds_of(row) or 0.0
    for name, node in zip(names, (profile.total, *profile.total.descendants()), strict=True):
        for phase in PHASES:
            own = getattr(node.own, phase)
            times[name, phase, None] = [own.host_seconds or 0.0, device_seconds_of(own) or 0.0]
    unlisted = listed.get((None, None, None), (0.0, 0.0))
    others = [pair for key, pair in times.items() if key[2] is None and key not in listed]
    rest = [_remaining_share(sum(pair[at] for pair in others), unlisted[at]) for at in (0, 1)]

    def factors(*key: Any) -> dict[str, float]:
        excess, whole = listed.get(key), times[key]
        host, device = (
            _remaining_share(whole[at], excess[at]) if excess else rest[at] for at in (0, 1)
        )
        on_device = dict.fromkeys(_ON_DEVICE, device if whole[1] else host)
        return on_device | {_HOST: host, "device_wait_seconds": host}

    def shortened(row: Any) -> Any:
        found = factors(row.module, row.phase, row.name).items()
        return row._replace(**{n: f * getattr(row, n) for n, f in found if getattr(row, n, None)})

    for phase in PHASES:
        by_node = [factors(name, phase, None) for name in names]
        for metric in (_HOST, *_ON_DEVICE):
            pairs = zip(table[f"own.{phase}.{metric}"], by_node, strict=True)
            table[f"own.{phase}.{metric}"] = [each and each * of[metric] for each, of in pairs]
    run, lost, data = profile.run, warm_up.wall_seconds, warm_up.data_seconds
    # The host's time outside any module is in no excess, but the device waited for it too.
    explained = sum(max(each[3:]) for each in warm_up.excesses if each.op is None)
    outside, *inside = table["own.forward.device_wait_seconds"]
    table["own.forward.device_wait_seconds"] = [
        max(0.0, outside - max(0.0, lost - explained)),
        *inside,
    ]
    taken = (each._replace(seconds=-each.seconds, syncs=0) for each in warm_up.lines)
    even: _Profile = replace(
        profile,
        warm_up=None,
        lines=profile.lines and summed_lines((*profile.lines, *taken)),
        total=tree_of(table),
        ops=tuple(map(shortened, profile.ops)),
        collectives=tuple(map(shortened, profile.collectives)),
        wall_seconds=max(0.0, profile.wall_seconds - lost),
        garbage_seconds=profile.garbage_seconds
        and max(0.0, profile.garbage_seconds - warm_up.garbage_seconds),
        run=run and run.shortened(max(0.0, lost - data))._replace(data=max(0.0, run.data - data)),
    )
    return even


def _remaining_share(whole: float, excess: float) -> float:
    return max(0.0, 1 - excess / whole) if whole > 0 else 1.0
