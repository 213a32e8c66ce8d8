"""Finds problems with steps: stalls, drift, waits for data, and padding."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.result.profile import ProfileData
from flopsx.result.steps import SlowStep, StepTimes, Stretch, describe_cause, middle_of

_LEAST_STEPS = 8
# A stall takes twice a usual step, and more than a scheduler's time slice beyond it.
_STALL_RATIO = 2
_LEAST_STALL_SECONDS = 0.02
_LEAST_STALL_SHARE = 0.005
_STRIKING_RATIO = 10  # such a step is reported however rare it is
_GENERATION_SHARE = 0.75  # of the lost time, from which on generate() explains the slow steps
_LEAST_DRIFT_STEPS = 32
_LEAST_DRIFT = 1.2
_LEAST_LOADING = 0.1
_LEAST_PADDING = 0.2

_REMEDIES = {
    "module": "Compare that step's inputs with a usual one's, and look for I/O or a lock there.",
    "loading": "Give the DataLoader more workers, and persistent_workers=True.",
    "garbage collection": "Call gc.freeze() after set-up, or collect by hand between steps.",
    "collective": "Another rank was late: merge the ranks' profiles to find it.",
    "outside": "Put flopsx.region() around logging, saving and other suspects.",
}
_NO_CAUSE = "To see where, observe every step and keep a timeline."
_IN_A_VIEWER = "To see where, open the trace at that step in a viewer."


def step_findings(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    times = profile.step_times
    if times and times.count >= _LEAST_STEPS and times.median and times.mean:
        if times.sizes:
            yield from _stalls_by_size(profile, times)
        else:
            yield from _stalls(profile, times, _occasional_generation(profile, times))
        yield from _drift(times)
    if evidence.wall and (share := evidence.for_data / evidence.wall) >= _LEAST_LOADING:
        yield Finding(
            "loading",
            share,
            f"{share:.0%} of the steps' time is spent waiting for data. Give the DataLoader more "
            "workers and persistent_workers=True, or prepare the data beforehand.",
        )
    if profile.padding and profile.padding >= _LEAST_PADDING:
        yield Finding(
            "padding",
            profile.padding,
            f"{profile.padding:.0%} of the tokens are padding. Pack the sequences, or batch those "
            "of like length together.",
        )


def _occasional_generation(profile: ProfileData, times: StepTimes) -> float:
    """Return the seconds spent in generate(), or 0 if the usual step may call it too."""
    if profile.generation is None:
        return 0.0
    first, between = profile.generation.first_token, profile.generation.between_tokens
    seconds = first.mean * first.count + (between.mean * between.count if between else 0.0)
    # Speculative decoding has no times between tokens.
    stages = (each for each in profile.regions if each.name in ("prefill", "decode"))
    ranks = max(1, sum(number for _, number in times.histogram) / times.count)
    seconds = max(seconds, sum(each.all_phases.host_seconds or 0.0 for each in stages) / ranks)
    is_rare = 2 * first.count <= times.count or seconds / first.count > times.median
    return seconds if is_rare else 0.0


def _stalls(profile: ProfileData, times: StepTimes, generating: float) -> Iterator[Finding]:
    slowest = profile.slowest_steps
    least = max(_STALL_RATIO * times.median, times.median + _LEAST_STALL_SECONDS)
    slow = [step for step in slowest if step.seconds >= least]
    # The first step warms up, and recompiles have a finding of their own.
    stalls = [step for step in slow if step.index and step.cause != "compiling"]
    if not stalls:
        return
    count, lost = len(stalls), sum(step.seconds - times.median for step in stalls)
    if len(slow) == len(slowest):  # the profile keeps only a few, so there may be more
        # A merged profile's histogram has each step once for each rank.
        copies = max(1, sum(number for _, number in times.histogram) / times.count)
        above = [(middle_of(each), number / copies) for each, number in times.histogram]
        above = [(seconds, number) for seconds, number in above if seconds >= least]
        excused = [step.seconds - times.median for step in slow if step not in stalls]
        count = max(count, round(sum(number for _, number in above)) - len(excused))
        lost = max(lost, sum((each - times.median) * n for each, n in above) - sum(excused))
    if generating >= _GENERATION_SHARE * lost:
        return  # these steps do more work, as the rollouts of reinforcement learning do
    share, worst = min(1.0, lost / (times.mean * times.count)), stalls[0]
    if share < _LEAST_STALL_SHARE and worst.seconds < _STRIKING_RATIO * times.median:
        return
    text = (
        f"{count:,} of {times.count:,} steps stalled, which cost {share:.1%} of the time. Step "
        f"{worst.index:,} took {worst.seconds / times.median:,.1f} times as long as the median."
    )
    causes = Counter(filter(None, map(describe_cause, stalls)))
    typical = SlowStep(0, 0.0)
    for cause, number in causes.most_common(1):
        typical = next(step for step in stalls if describe_cause(step) == cause)
        who = "The" if number == len(stalls) else f"{number} of the"
        who = "It" if len(stalls) == 1 else f"{who} slowest {len(stalls)}"
        text += f" {who} lost the time {cause}."
    if generating:
        text += f" Calls of generate() explain up to {generating / lost:.0%} of the lost time."
    text += " " + _REMEDIES.get(typical.cause or "", _IN_A_VIEWER if profile.trace else _NO_CAUSE)
    yield Finding("stall", share, text, typical.module, region=typical.region, phase=typical.phase)


def _stalls_by_size(profile: ProfileData, times: StepTimes) -> Iterator[Finding]:
    """Compare each step with those of about as many tokens, as prefill with prefill."""
    # The slowest step of each size is known, even if larger steps have taken its place in the list.
    known = {
        each.slowest: SlowStep(each.slowest, each.max, tokens=each.tokens) for each in times.sizes
    }
    known |= {step.index: step for step in profile.slowest_steps}
    steps = (step for step in known.values() if step.index and step.cause != "compiling")
    losses = [
        (step.seconds - usual, step)
        for step, usual in ((step, times.usual_for(step.tokens)) for step in steps)
        if step.seconds >= max(_STALL_RATIO * usual, usual + _LEAST_STALL_SECONDS)
    ]
    share = min(1.0, sum(lost for lost, _ in losses) / (times.mean * times.count))
    if share < _LEAST_STALL_SHARE:
        return
    lost, worst = max(losses, key=lambda each: each[0])
    cause = describe_cause(worst)
    ratio = worst.seconds / (worst.seconds - lost)
    text = (
        f"At least {len(losses):,} of {times.count:,} steps stalled, which cost {share:.1%} of the "
        f"time. Step {worst.index:,} took {ratio:,.1f} times as long as others with about as many "
        f"tokens. {f'It lost the time {cause}. ' if cause else ''}"
        f"{_REMEDIES.get(worst.cause or '', _NO_CAUSE)}"
    )
    yield Finding("stall", share, text, worst.module, region=worst.region, phase=worst.phase)


def _drift(times: StepTimes) -> Iterator[Finding]:
    size = len(times.series) // 4
    if times.count < _LEAST_DRIFT_STEPS or not size:
        return
    usual = list(map(_without_slowest, times.series[-4 * size :]))
    quarters = [median(usual[start : start + size]) for start in range(0, 4 * size, size)]
    first, last = quarters[0], quarters[-1]
    if first > 0 and last >= _LEAST_DRIFT * first and quarters == sorted(quarters):
        yield Finding(
            "drift",
            1 - first / fmean(quarters),
            f"Steps drift slower: those of the last quarter take {last / first - 1:.0%} longer "
            "than those of the first. Look for a list, a cache or an autograd graph that grows, "
            "for longer inputs, or for a device that throttles.",
        )


def _without_slowest(stretch: Stretch) -> float:
    if stretch.steps < 2:
        return stretch.mean
    return (stretch.mean * stretch.steps - stretch.max) / (stretch.steps - 1)
