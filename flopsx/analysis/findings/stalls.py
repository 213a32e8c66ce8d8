"""Finds steps that took far longer than comparable ones, and removes rare stalls from a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from flopsx.analysis.findings.finding import Finding
from flopsx.combine.warm_up import without_extra_time
from flopsx.result.metrics import device_seconds_of
from flopsx.result.op import Op
from flopsx.result.parts.lines import Line
from flopsx.result.profile import ProfileData, rank_count
from flopsx.result.ranks import Collective
from flopsx.result.steps import Excess, SlowStep, StepTimes, WarmUp, describe_cause, middle_of

_LEAST_STEPS = 8
# A stall takes twice a usual step, and more than a scheduler's time slice beyond it.
_RATIO = 2
_LEAST_SECONDS = 0.02
_LEAST_SHARE = 0.005
_STRIKING_RATIO = 10  # such a step is reported however rare it is
_GENERATION_SHARE = 0.75  # of the lost time, from which on generate() explains the slow steps
_RARE = 1 / 8  # more frequent stalls are a cost of the steps, on average

_REMEDIES = {
    "module": "Compare that step's inputs with a usual one's, and look for I/O or a lock there.",
    "loading": "Give the DataLoader more workers, and persistent_workers=True.",
    "garbage collection": "Call gc.freeze() after set-up, or collect by hand between steps.",
    "collective": "Another rank was late: merge the ranks' profiles to find it.",
}
_WITH_A_LINE = "Run that line less often, or on another thread."
_NEEDS_LINES = "To see which line of the program that is, profile with lines=True."
_NO_CAUSE = "To see where, observe every step and keep a timeline."
_IN_A_VIEWER = "To see where, open the trace at that step in a viewer."


class Stalls(NamedTuple):
    """`steps` steps stalled and lost `seconds`. `slowest` has those kept, with what each lost."""

    slowest: list[tuple[SlowStep, float]]
    steps: int
    seconds: float
    generating: float = 0.0


def stalls_in(profile: ProfileData) -> Stalls | None:
    times = profile.step_times
    if not (times and times.count >= _LEAST_STEPS and times.median and times.mean):
        return None
    # The slowest step of each size is known, even if larger steps have taken its place in the list.
    known = {x.slowest: SlowStep(x.slowest, x.max, tokens=x.tokens) for x in times.sizes}
    known |= {step.index: step for step in profile.slowest_steps}
    usual = ((step, times.usual_for(step.tokens)) for step in known.values())
    slow = [(step, step.seconds - each) for step, each in usual if step.seconds >= _least(each)]
    # The first step warms up, and recompiles have a finding of their own.
    stalls = [(step, lost) for step, lost in slow if step.index and step.cause != "compiling"]
    if not stalls:
        return None
    stalls.sort(key=lambda each: -each[1])
    count, lost = len(stalls), sum(each for _, each in stalls)
    if times.sizes:
        return Stalls(stalls, count, lost)
    if len(slow) == len(known):  # there may be more
        ranks = _ranks_in_histogram(times)
        above = [(middle_of(each), number / ranks) for each, number in times.histogram]
        above = [(seconds, n) for seconds, n in above if seconds >= _least(times.median)]
        excused = sum(each for _, each in slow) - lost
        count = max(count, round(sum(number for _, number in above)) - len(slow) + count)
        lost = max(lost, sum((each - times.median) * n for each, n in above) - excused)
    generating = _occasional_generation(profile, times)
    # Such steps do more work, as the rollouts of reinforcement learning do.
    is_work = generating >= _GENERATION_SHARE * lost
    return None if is_work else Stalls(stalls, count, lost, generating)


def _least(usual: float) -> float:
    return max(_RATIO * usual, usual + _LEAST_SECONDS)


def _occasional_generation(profile: ProfileData, times: StepTimes) -> float:
    """Return the seconds spent in generate(), or 0 if the usual step may call it too."""
    if profile.generation is None:
        return 0.0
    first, between = profile.generation.first_token, profile.generation.between_tokens
    seconds = first.mean * first.count + (between.mean * between.count if between else 0.0)
    # Speculative decoding has no times between tokens.
    stages = (each for each in profile.regions if each.name in ("prefill", "decode"))
    ranks = _ranks_in_histogram(times)
    seconds = max(seconds, sum(each.all_phases.host_seconds or 0.0 for each in stages) / ranks)
    is_rare = 2 * first.count <= times.count or seconds / first.count > times.median
    return seconds if is_rare else 0.0


def stall_finding(profile: ProfileData, stalls: Stalls | None) -> Iterator[Finding]:
    if not (stalls and (times := profile.step_times)):
        return
    steps, (worst, lost) = [step for step, _ in stalls.slowest], stalls.slowest[0]
    share = min(1.0, stalls.seconds / (times.mean * times.count))
    ratio = worst.seconds / (worst.seconds - lost)
    if share < _LEAST_SHARE and ratio < _STRIKING_RATIO:
        return
    others = "others with about as many tokens" if times.sizes else "the median"
    text = "At least " * bool(times.sizes) + (
        f"{stalls.steps:,} of {times.count:,} steps stalled, which cost {share:.1%} of the time. "
        f"Step {worst.index:,} took {ratio:,.1f} times as long as {others}."
    )
    typical = SlowStep(0, 0.0)
    for cause, number in Counter(filter(None, map(describe_cause, steps))).most_common(1):
        typical = next(step for step in steps if describe_cause(step) == cause)
        who = "The" if number == len(steps) else f"{number} of the"
        who = "It" if len(steps) == 1 else f"{who} slowest {len(steps)}"
        text += f" {who} lost the time {cause}."
    if stalls.generating:
        explained = stalls.generating / stalls.seconds
        text += f" Calls of generate() explain up to {explained:.0%} of the lost time."
    text += f" {_remedy(profile, typical)}"
    found = Finding("stall", share, text, typical.module, region=typical.region)
    yield found._replace(phase=typical.phase).at(typical)


def _remedy(profile: ProfileData, step: SlowStep) -> str:
    if step.cause in _REMEDIES:
        return _REMEDIES[step.cause]
    if step.file or step.region:
        return _WITH_A_LINE if step.file else "Run that region less often, or on another thread."
    if profile.trace:
        return _IN_A_VIEWER
    return _NEEDS_LINES if profile.lines is None else _NO_CAUSE


def without_stalls(profile: ProfileData, stalls: Stalls | None) -> tuple[ProfileData, float]:
    """Returns the profile of the usual steps, and the wall time that was taken out for that."""
    times = profile.step_times
    if not (stalls and times and profile.wall_seconds) or stalls.steps > _RARE * times.count:
        return profile, 0.0
    scale = stalls.seconds / sum(lost for _, lost in stalls.slowest)
    every = [(step, scale * lost) for step, lost in stalls.slowest]
    observed = [(step, lost) for step, lost in every if step.observed]
    by_place: defaultdict[tuple[str | None, str], float] = defaultdict(float)
    for step, lost in observed:
        if step.phase:
            by_place[step.module, step.phase] += lost
    wall = min(profile.wall_seconds, sum(lost for _, lost in observed))
    ranks = rank_count(profile)
    excesses = [each for at, lost in by_place.items() for each in _excesses(profile, *at, lost)]
    extra = WarmUp(
        stalls.slowest[0][0],
        wall,
        sum(lost for step, lost in every if step.cause == "loading") / ranks,
        sum(lost for step, lost in observed if step.cause == "garbage collection"),
        (*excesses, *_waits_of_others(profile, wall * (ranks - 1))),
        tuple(each for step, lost in observed for each in _lines(profile, step, lost)),
    )
    return without_extra_time(profile, extra), wall


def _excesses(profile: ProfileData, module: str | None, phase: str, lost: float) -> list[Excess]:
    """The time was lost in the module's own code if that has enough, and else in its slowest op."""
    node = profile[module] if module is not None and module in profile else profile.total
    every: list[Op | Collective] = [*profile.ops, *profile.collectives]
    rows = [row for row in every if (row.module, row.phase) == (module, phase)]
    own = getattr(node.own, phase)
    on_device = lost if (device_seconds_of(own) or 0.0) > lost else 0.0
    code = (own.host_seconds or 0.0) - sum(row.host_seconds or 0.0 for row in rows)
    found = [Excess(module, phase, None, lost, on_device)]
    if rows and module is not None and (on_device or 2 * code < lost):
        slowest = max(rows, key=lambda row: device_seconds_of(row) or row.host_seconds or 0.0)
        found.append(Excess(module, phase, slowest.name, lost, on_device))
    return found


def _waits_of_others(profile: ProfileData, seconds: float) -> Iterator[Excess]:
    """The other ranks waited for the one that stalled, in the collective with the longest waits."""
    if seconds and profile.collectives:
        row = max(profile.collectives, key=lambda each: each.wait_seconds or 0.0)
        times = seconds, seconds if row.device_seconds else 0.0
        yield from (Excess(row.module, row.phase, name, *times) for name in (None, row.name))


def _lines(profile: ProfileData, step: SlowStep, lost: float) -> list[Line]:
    alike = (x for x in profile.lines or () if (x.file, x.line) == (step.file, step.line))
    return [each._replace(seconds=lost) for each in alike][:1]


def _ranks_in_histogram(times: StepTimes) -> float:
    """A merged profile's histogram has each step once for each rank."""
    return max(1, sum(number for _, number in times.histogram) / times.count)
