"""Adds the steps to a profile: their number, work and times, and why the slowest were slow."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.places import Place
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.steps.schedule import overhead_share
from flopsx.capture.windows.snapshots import WindowCursor, on_grid
from flopsx.result.caveat import Kind
from flopsx.result.cost import PHASES
from flopsx.result.metrics import device_seconds_of
from flopsx.result.steps import (
    RunTimes,
    SlowStep,
    StepSize,
    StepTimes,
    Stretch,
    bucket_of,
    quantiles,
)

_NO_STEPS = Kind(
    "no steps", "No step was observed: skip is {subject}, and step() was called {count} times."
)
_EXCLUDED = Kind(
    "set aside", "The region {subject!r} is part of no step: no other figure includes its work."
)
_OUTSIDE_THE_MODEL = {
    "loading": "loading",
    "garbage collection": "collecting",
    "compiling": "compiling",
}
# Fields of a slow step. A step has a suspect for each module, so these are plain tuples.
_SUSPECT = ("cause", "module", "phase", "region")
_Suspect = tuple[str | None, ...]


class StepFigures(Probe):
    def before_stop(self) -> None:
        clock = self.context.clock
        if clock.index and not (clock.open_step_has_calls() or clock.has_called):
            clock.drop_seconds()  # what follows the last step is part of none

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        clock, is_running = self.context.clock, self.context.is_running
        open_step = clock.open_step_facts()
        if cursor.number is not None:
            # A step that has yet to end belongs to a later window.
            open_step = None if is_running or cursor.has_open_step else open_step
            cursor.has_open_step = not is_running
        steps, seconds = clock.totals()
        samples, tokens = clock.work()
        positions, padding = clock.batches.padding(waits) if clock.batches else (0, 0)
        return {
            "step_log": clock.log.read(cursor.number, open_step),
            "steps": steps,
            "overhead": [overhead_share(clock.log)],  # a share, so a window must not subtract it
            "wall_seconds": on_grid(seconds),
            "samples": samples,
            "tokens": tokens,
            "positions": positions,
            "padding": padding,
            **{f"run.{name}": each for name, each in self.context.run.times()._asdict().items()},
        }

    def contribute(self, draft: Draft) -> None:
        clock, totals = self.context.clock, draft.totals
        draft.fields |= {name: totals[name] for name in ("steps", "samples", "tokens")}
        draft.fields["wall_seconds"] = totals["wall_seconds"] if draft.rows.timed else None
        if totals["positions"]:
            draft.fields["padding"] = totals["padding"] / totals["positions"]
        if clock.totals()[0] == 0:
            draft.caveats.insert(0, _NO_STEPS(str(clock.skip), clock.index))
        regions = self.context.sites.regions.values()
        draft.caveats += map(
            _EXCLUDED, {r.name: None for r in regions if r.name and not r.is_in_steps}
        )
        if not draft.rows.timed:
            return
        if share := totals["overhead"][0]:
            draft.fields["overhead_seconds"] = share * totals["wall_seconds"]
        run = RunTimes._make(totals[f"run.{name}"] for name in RunTimes._fields)
        recording = self.context.recording
        if not (native.has_run_backward(recording) or recording.optimizer_steps()):
            run = run.as_inference()
        draft.fields["run"] = run
        if times := step_times(totals["step_log"], totals):
            if totals["steps"] == 1 and draft.is_from_start:
                whole = draft.total.all_phases
                busy = whole.busy_seconds or device_seconds_of(whole) or 0
                times = _at_least(times, busy / draft.environment.device_count)
            draft.fields["step_times"] = times
            draft.fields["slowest_steps"] = slowest_steps(totals["step_log"], times, draft.places)


def step_times(reading: native.StepReading, totals: Mapping[str, Any]) -> StepTimes | None:
    """Summarize a step log. It gets a rate for the samples and tokens that `totals` has."""
    # Where inputs proved ambiguous, the earlier steps' rates cannot be trusted either.
    rates = [name for name in ("samples", "tokens") if totals.get(name) is not None]
    figures = reading.figures()
    if not (count := figures["count"]):
        return None
    series, histogram = tuple(map(Stretch._make, figures["series"])), tuple(figures["histogram"])
    sizes = tuple(map(StepSize._make, figures["sizes"]))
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
        samples_per_second=figures["samples_per_second"] if "samples" in rates else None,
        tokens_per_second=figures["tokens_per_second"] if "tokens" in rates else None,
        follows_device=2 * figures["on_device"] >= count,
        histogram=histogram,
        series=series,
        sizes=sizes if "tokens" in rates and _differ_widely(sizes) else (),
    )


def _differ_widely(sizes: Sequence[StepSize]) -> bool:
    return len(sizes) > 1 and sizes[-1].tokens >= 4 * sizes[0].tokens


def _at_least(times: StepTimes, device_seconds: float) -> StepTimes:
    """Lengthen a single step to the device's busy time, since no device event marks its end."""
    if times.count > 1 or times.follows_device or not 0 < times.mean < device_seconds:
        return times
    seconds = times.max + device_seconds - times.mean
    samples, tokens = (
        rate and rate * times.mean / device_seconds
        for rate in (times.samples_per_second, times.tokens_per_second)
    )
    return StepTimes(
        count=1,
        median=seconds,
        p90=seconds,
        p99=seconds,
        max=seconds,
        min=seconds,
        mean=device_seconds,
        deviation=0.0,
        samples_per_second=samples,
        tokens_per_second=tokens,
        follows_device=True,
        histogram=((bucket_of(seconds), 1),),
        series=(Stretch(times.series[0].first, 1, seconds, seconds, seconds),),
    )


def slowest_steps(
    reading: native.StepReading, times: StepTimes, places: Mapping[int, Place]
) -> tuple[SlowStep, ...]:
    steps = tuple(explained(step, times.median, places) for step in reading.slowest())
    return (replace(steps[0], seconds=times.max), *steps[1:])


def explained(step: Mapping[str, Any], median: float, places: Mapping[int, Place]) -> SlowStep:
    plain = SlowStep(
        step["index"], step["seconds"], observed=step["observed"], tokens=step["tokens"]
    )
    if not plain.stands_out(median):
        return plain
    lost = step["seconds"] - median
    owners: defaultdict[_Suspect, float] = defaultdict(float)
    # Causes lie within some module's time, so they are preferred if they explain enough of it.
    causes: defaultdict[_Suspect, float] = defaultdict(float)
    for scope, phase, waits, seconds in step["slowdowns"]:
        if suspect := _suspect(places, scope, phase, waits):
            (causes if waits else owners)[suspect] += seconds
    causes |= {(cause,): step[key] for cause, key in _OUTSIDE_THE_MODEL.items()}
    on_device = {}
    *row, seconds = step["device_slowdown"] or [math.inf]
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
    if place is None or not place.is_in_steps:
        return None
    module = place.branch.module
    if waits or module is not None:
        return "collective" if waits else "module", module, PHASES[phase], None
    return "outside", None, PHASES[phase], place.region.name if place.region else None
