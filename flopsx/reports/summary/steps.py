"""The lines about step times, which open a report."""

from collections.abc import Iterator

from flopsx import units
from flopsx.result.profile import ProfileData
from flopsx.result.steps import Generation, RunTimes, SlowStep, StepTimes, describe_cause

_SLOW_RATIO = 1.5  # a step within this much of the median is not worth a line
_LEAST_PART = 0.005
_PARTS = {
    **{name: name for name in ("training", "inference")},
    "data": "waiting for data",
    "idle": "waiting for requests",
    **{name: name for name in ("evaluation", "saving", "compiling")},
    "other": "start-up and other code",
}


def one_step(profile: ProfileData) -> list[str]:
    lines = list(_one_step(profile.step_times, profile.padding)) if profile.step_times else []
    return [*lines, *([_generation(profile.generation)] if profile.generation else [])]


def other_times(profile: ProfileData) -> list[str]:
    """Returns the lines about unusual steps, and about the time between the steps."""
    lines: list[str] = []
    if times := profile.step_times:
        slowest = profile.slowest_steps
        slow = [x for x in slowest if x.seconds > _SLOW_RATIO * times.usual_for(x.tokens)]
        lines += [f"Slowest: {describe_slow_step(each)}." for each in slow[:1]]
    if profile.warm_up:
        step = describe_slow_step(profile.warm_up.step)
        lines.append(f"Warm-up: {step}. Step times, rates and findings leave it out.")
    if profile.run:
        lines += _run(profile.run)
    return lines


def describe_slow_step(step: SlowStep) -> str:
    text = f"step {step.index:,} took {units.duration(step.seconds)}"
    if cause := describe_cause(step):
        return f"{text}, and lost {units.duration(step.lost_seconds)} {cause}"
    return text if step.observed else f"{text}, and was not observed"


def _one_step(times: StepTimes, padding: float | None) -> Iterator[str]:
    parts = [f"One step: {_spread(times)}"] if times.count > 1 else []
    rates = {"samples/s": times.samples_per_second, "tokens/s": times.tokens_per_second}
    if known := [f"{units.short_rate(n)} {unit}" for unit, n in rates.items() if n is not None]:
        parts.append(", ".join(known) + (f" ({padding:.0%} padding)" if padding else ""))
    if parts:
        yield "Throughput: " * (times.count < 2) + "; ".join(parts) + "."
    if times.sizes:
        ends = (times.sizes[0], times.sizes[-1])
        sizes = (
            f"{units.plural(each.steps, 'step')} of about "
            f"{units.plural(round(each.tokens), 'token')} took {units.duration(each.mean)}"
            for each in ends
        )
        yield f"On average, {' and '.join(sizes)}."


def _spread(times: StepTimes) -> str:
    if times.count == 1:
        return units.duration(times.median)
    return f"median {units.duration(times.median)}, p99 {units.duration(times.p99)}"


def _generation(generation: Generation) -> str:
    line = f"Time to the first token: {_spread(generation.first_token)}"
    if generation.between_tokens:
        line += f"; between tokens: {_spread(generation.between_tokens)}"
    return line + "."


def _run(run: RunTimes) -> Iterator[str]:
    least = _LEAST_PART * run.seconds
    # If the steps took nearly the whole run, the headline already gives that time.
    longest = max(run.data, run.evaluation, run.saving, run.compiling, run.idle)
    if longest > least or run.other > max(0.1 * run.seconds, 0.1):
        parts = ((words, getattr(run, name)) for name, words in _PARTS.items())
        shares = (f"{each / run.seconds:.0%} {name}" for name, each in parts if each > least)
        yield f"The run took {units.duration(run.seconds)}: {', '.join(shares)}."
