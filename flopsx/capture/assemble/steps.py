"""Turns readings of the log of steps into their times, and explains the slowest."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from flopsx.capture.assemble.places import Place
from flopsx.capture.windows.snapshots import Span, StepTotals
from flopsx.result.cost import PHASES
from flopsx.result.metrics import device_seconds_of
from flopsx.result.node import Node
from flopsx.result.steps import Generation, SlowStep, StepTimes, Stretch, bucket_of, quantiles

if TYPE_CHECKING:
    from flopsx.capture._native import StepReading

_OUTSIDE_THE_MODEL = {
    "loading": "loading",
    "garbage collection": "collecting",
    "compiling": "compiling",
}


# Fields of a slow step. A step has a suspect for each module, so these are plain tuples.
_SUSPECT = ("cause", "module", "phase", "region")
_Suspect = tuple[str | None, ...]


def timed_figures(
    span: Span, places: Mapping[int, Place], total: Node, devices: int
) -> dict[str, Any]:
    """Fields of a profile."""
    totals, reading = span.totals(), span.end.steps
    times = _step_times(reading, totals)
    if times and totals.steps == 1 and span.start is None:
        whole = total.all_phases
        times = _at_least(times, (whole.busy_seconds or device_seconds_of(whole) or 0) / devices)
    return {
        "step_times": times,
        "slowest_steps": _slowest_steps(reading, times, places) if times else (),
        "run": span.run(),
        "generation": _generation(span.end.tokens),
        "garbage_seconds": totals.garbage_seconds,
    }


def _step_times(reading: "StepReading", totals: StepTotals | None = None) -> StepTimes | None:
    figures = reading.figures()
    if not (count := figures["count"]):
        return None
    series, histogram = tuple(map(Stretch._make, figures["series"])), tuple(figures["histogram"])
    least, most = min(each.min for each in series), max(each.max for each in series)
    median, p90, p99 = quantiles(histogram, least, most)
    return StepTimes(
        count=count,
        median=median,
        p90=p90,
        p99=p99,
        max=most,
        min=least,
        mean=max(0.0, figures["mean"]),
        deviation=math.sqrt(max(0.0, figures["squares"]) / max(1, count - 1)),
        # Where inputs proved ambiguous, the earlier steps' figures cannot be trusted either.
        samples_per_second=figures["samples_per_second"]
        if totals and totals.samples is not None
        else None,
        tokens_per_second=figures["tokens_per_second"]
        if totals and totals.tokens is not None
        else None,
        follows_device=2 * figures["on_device"] >= count,
        histogram=histogram,
        series=series,
    )


def _at_least(times: StepTimes, device_seconds: float) -> StepTimes:
    """A profile without a boundary has no event to end on, but its one step took this long."""
    if times.count > 1 or times.follows_device or not 0 < times.mean < device_seconds:
        return times
    seconds = times.max + device_seconds - times.mean
    samples, tokens = (
        rate and rate * times.mean / device_seconds
        for rate in (times.samples_per_second, times.tokens_per_second)
    )
    return StepTimes(
        *(1, seconds, seconds, seconds, seconds, seconds, device_seconds, 0.0, samples, tokens),
        follows_device=True,
        histogram=((bucket_of(seconds), 1),),
        series=(Stretch(times.series[0].first, 1, seconds, seconds, seconds),),
    )


def _generation(readings: Sequence["StepReading"]) -> Generation | None:
    first, between = map(_step_times, readings) if readings else (None, None)
    return Generation(first, between) if first else None


def _slowest_steps(
    reading: "StepReading", times: StepTimes, places: Mapping[int, Place]
) -> tuple[SlowStep, ...]:
    steps = tuple(_explained(step, times.median, places) for step in reading.slowest())
    return (replace(steps[0], seconds=times.max), *steps[1:])


def _explained(step: Mapping[str, Any], median: float, places: Mapping[int, Place]) -> SlowStep:
    plain = SlowStep(step["index"], step["seconds"], observed=step["observed"])
    if (lost := step["seconds"] - median) <= 0:
        return plain
    owners: defaultdict[_Suspect, float] = defaultdict(float)
    # These happen within some owner's time, so they come first if they account for much of it.
    causes: defaultdict[_Suspect, float] = defaultdict(float)
    for scope, phase, waits, seconds in step["losses"]:
        if suspect := _suspect(places, scope, phase, waits):
            (causes if waits else owners)[suspect] += seconds
    causes |= {(cause,): step[key] for cause, key in _OUTSIDE_THE_MODEL.items()}
    on_device = {}
    *row, seconds = step["device_loss"] or [math.inf]
    if seconds < 2 * lost and (suspect := _suspect(places, *row)):  # a larger one is another step's
        on_device[suspect] = min(lost, seconds)
    if step["observed"] and not step["follows_device"]:
        rest = step["host_seconds"] - sum(owners.values()) - step["loading"] - step["compiling"]
        owners["outside", None, None, None] = rest
        least = max(owners.values()) / 2
    else:
        least = lost / 2  # the host may only have been waiting for the device
    for suspects in (causes, on_device, owners):
        suspect, seconds = max(reversed(suspects.items()), key=itemgetter(1), default=((), 0.0))
        if seconds > max(0.0, least):
            blamed: dict[str, Any] = dict(zip(_SUSPECT, suspect, strict=False))
            return replace(plain, **blamed, lost_seconds=seconds)
    return plain


def _suspect(places: Mapping[int, Place], scope: int, phase: int, waits: bool) -> _Suspect | None:
    place = places.get(scope)
    if place is None or (place.regions and not all(each.counts for each in place.regions)):
        return None
    module = place.branch.module
    if waits or module is not None:
        return "collective" if waits else "module", module, PHASES[phase], None
    return "outside", None, PHASES[phase], place.region.name if place.region else None
