"""What changed between two profiles, for each step, sample or token."""

import math
from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from flopsx.combine.noise import Interval, interval
from flopsx.combine.warm_up import steady_part_of
from flopsx.result.cost import COST_METRICS, Cost
from flopsx.result.metrics import clock_of, is_too_short_for_events
from flopsx.result.node import own_memory
from flopsx.result.profile import ProfileData

_Profile = TypeVar("_Profile", bound=ProfileData)
_Key = TypeVar("_Key", str, str | None)

UNITS = ("step", "sample", "token")
_LISTED = [metric.name for metric in COST_METRICS if metric.listed]
METRICS = ("time", "flops", "macs", "bytes", "params", "memory", *_LISTED)

# The figures of all phases, None where not measured. They are for one step, sample or token, except
# for `params` and `memory`, which is the peak or a module's part of it.
if TYPE_CHECKING:
    Figures = Any
else:
    Figures = namedtuple("Figures", METRICS, defaults=[None] * len(METRICS))


class Change(NamedTuple):
    """The figures of a module or op in two profiles, with None for a profile that lacks it.

    The `name` None stands for the work outside any module.
    """

    name: str | None
    before: Figures | None
    after: Figures | None

    def values(self, metric: str) -> tuple[float | None, float | None]:
        return (
            0 if self.before is None else getattr(self.before, metric),
            0 if self.after is None else getattr(self.after, metric),
        )

    def delta(self, metric: str) -> float | None:
        before, after = self.values(metric)
        return None if before is None or after is None else after - before

    def growth(self, metric: str) -> float | None:
        """The relative change: 0.25 for a quarter more, and infinite for growth from zero."""
        before, delta = self.values(metric)[0], self.delta(metric)
        if not delta:
            return delta
        return delta / before if before else math.inf


@dataclass(frozen=True, repr=False)
class DiffData(Generic[_Profile]):
    """The modules and ops that changed, with the largest change of the metric `by` first.

    A module's figures leave out its children's, so that a cause is not buried under its ancestors.
    The time of `total` is wall time. Sums are `per` "step", "sample" or "token". `interval` is for
    the growth of that time, and None unless both profiles have the times of several steps.
    """

    total: Change
    modules: tuple[Change, ...]
    ops: tuple[Change, ...]
    by: str
    notes: tuple[str, ...]
    profiles: tuple[_Profile, _Profile]
    per: str = "step"
    interval: Interval | None = None


def diff(a: _Profile, b: _Profile, by: str | None, per: str | None = None) -> DiffData[_Profile]:
    for which, profile in (("first", a), ("second", b)):
        if not isinstance(profile, ProfileData):
            raise TypeError(
                f"diff() takes profiles, not {type(profile).__name__}: flopsx.load() reads a file"
            )
        if profile.steps == 0:
            raise ValueError(f"the {which} profile has no observed step to compare")
    given, a, b = (a, b), steady_part_of(a), steady_part_of(b)
    per = _fair_unit(a, b) if per is None else per
    first, second = _work(a, per, "first"), _work(b, per, "second")
    total = Change("total", _total(a, first), _total(b, second))
    known = [metric for metric in METRICS if total.delta(metric) is not None]
    by = by or known[0]
    if by not in known:
        raise ValueError(f"these profiles can be compared by {', '.join(known)}, not by {by!r}")
    order = [by, *known]
    has_ops = ("flops" in known or bool(a.ops and b.ops)) and by != "memory"
    more_work = (second * a.steps) / (first * b.steps)
    return DiffData(
        total,
        _changes(_modules(a, first), _modules(b, second), order),
        _changes(_ops(a, first), _ops(b, second), order) if has_ops else (),
        by,
        tuple(_cautions(a, b)),
        given,
        per,
        interval(a.step_times, b.step_times, more_work) if "time" in known else None,
    )


def count_of(profile: ProfileData, unit: str) -> int | None:
    """Padding is no work that anyone wanted, so its tokens do not count."""
    count: int | None = getattr(profile, f"{unit}s")
    return round(count * (1 - (profile.padding or 0))) if count and unit == "token" else count


def is_empty(profile: ProfileData) -> bool:
    return not profile.ops and not any(node.calls for node in (*profile.modules, *profile.regions))


def _fair_unit(a: ProfileData, b: ProfileData) -> str:
    """The finest unit of work that both profiles know, or the step if its work is the same."""
    for unit in ("token", "sample"):
        first, second = count_of(a, unit), count_of(b, unit)
        if first and second:
            return "step" if first * b.steps == second * a.steps else unit
    return "step"


def _work(profile: ProfileData, per: str, which: str) -> int:
    if per not in UNITS:
        raise ValueError(f"per must be one of {UNITS}, not {per!r}")
    if not (count := count_of(profile, per)):
        raise ValueError(f"the {which} profile has no {per}s: pass them to step({per}s=)")
    return count


def _figures(
    cost: Cost, seconds: float | None, params: int | None, work: int, memory: int | None = None
) -> Figures:
    values = {"time": seconds} | {n: getattr(cost, n) for n in ("flops", "macs", "bytes", *_LISTED)}
    shares = {name: None if value is None else value / work for name, value in values.items()}
    return Figures(**shares, params=params, memory=memory)


def _total(profile: ProfileData, work: int) -> Figures:
    total = profile.total
    peak = profile.memory.peak_bytes if profile.memory else None
    return _figures(total.all_phases, profile.wall_seconds, total.params, work, peak)


def _modules(profile: ProfileData, work: int) -> dict[str | None, Figures]:
    found = {}
    for node in (profile.total, *profile.modules):
        cost = node.own.all_phases
        name = None if node is profile.total else node.name
        held = own_memory(node, "at_peak_bytes")
        seconds = cost.seconds
        if clock_of(cost) == "device_seconds":
            # Events cannot tell short kernels from the wait for their launch, but the sum is exact.
            seconds = (seconds or 0.0) + (cost.launch_seconds or 0.0)
        found[name] = _figures(cost, seconds, node.own_params, work, held)
    return found


def _ops(profile: ProfileData, work: int) -> dict[str, Figures]:
    costs: dict[str, Cost] = {}
    for op in profile.ops:
        costs[op.name] = costs[op.name] + op.cost if op.name in costs else op.cost
    return {
        name: _figures(cost, None if is_too_short_for_events(cost) else cost.seconds, None, work)
        for name, cost in costs.items()
    }


def _changes(
    before: Mapping[_Key, Figures], after: Mapping[_Key, Figures], order: list[str]
) -> tuple[Change, ...]:
    def sizes(change: Change) -> list[float]:
        return [abs(change.delta(metric) or 0) for metric in order]

    changes = (Change(name, before.get(name), after.get(name)) for name in {**before, **after})
    changed = (each for each in changes if any(sizes(each)) or None in (each.before, each.after))
    return tuple(sorted(changed, key=sizes, reverse=True))


def _cautions(a: ProfileData, b: ProfileData) -> Iterator[str]:
    for field in ("device_name", "cpu_threads", "tf32_matmul", "torch_version"):
        first, second = getattr(a.environment, field), getattr(b.environment, field)
        if first != second:
            yield f"The {field} differs: {first}, then {second}."
    if a.environment.counting_rules != b.environment.counting_rules:
        yield "The profiles were counted by different rules, so their counts may not compare."
    if is_too_short_for_events(a.total.all_phases) or is_too_short_for_events(b.total.all_phases):
        yield (
            "Many kernels were too short for events to time. The times of modules are then mostly "
            "those of the launches, and such ops have no time."
        )
    if bool(a.trace) != bool(b.trace):
        yield "Only one profile is from a trace, where torch.profiler slows the host."
    elif a.trace and b.trace and a.trace.has_steps != b.trace.has_steps:
        yield "Only one trace marks its steps, so all of the other counts as one step."
    if a.call and b.call and a.call != b.call:
        first, second = (
            f"{call.text} in {call.mode} mode" + " with backward" * call.backward
            for call in (a.call, b.call)
        )
        yield f"The call differs: {first}, then {second}."
    if bool(a.samples or a.tokens) != bool(b.samples or b.tokens):
        yield "Only one profile knows its samples or tokens, so their steps may hold unlike work."
    for which, profile in (("first", a), ("second", b)):
        if is_empty(profile):
            yield f"Nothing ran in the {which} profile."
