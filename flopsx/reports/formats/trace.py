"""The timeline, in the JSON trace format that Perfetto opens."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from flopsx import units
from flopsx.reports.table.view import View
from flopsx.result.parts.timeline import KeptStep, Label, Timeline
from flopsx.result.profile import ProfileData
from flopsx.result.steps import describe_cause

# The format counts in microseconds. Eighths of one are exact both as floats and in nanoseconds, so
# no reader's rounding can make a slice stick out of its parent.
_GRID_NANOSECONDS = 125
_DETAILS = {"module": "class", "op": "shapes", "collective": "group"}

_encode = json.JSONEncoder(separators=(",", ":")).encode


def render(profile: ProfileData, view: View) -> str:
    if not profile.timelines:
        raise ValueError(
            "this profile has no timeline to write as a trace: take it with timeline=N, or with "
            "--timeline N"
        )
    origin = min(timeline.origin for timeline in profile.timelines)
    # Perfetto treats thread 0 as idle, and a thread with its process's id as the main thread.
    numbers = itertools.count(len(profile.timelines) + 1)
    events = (
        event
        for process, timeline in enumerate(profile.timelines, 1)
        for event in _events(profile, timeline, origin, process, numbers)
    )
    about = {"exporter": "flopsx", "origin": origin, "notes": profile.notes}
    rest = _encode({"displayTimeUnit": "ms", "otherData": about})[1:]
    return '{"traceEvents":[\n' + ",\n".join(events) + f"\n],\n{rest}\n"


def _events(
    profile: ProfileData, timeline: Timeline, origin: float, process: int, numbers: Iterator[int]
) -> Iterator[str]:
    shift = round((timeline.origin - origin) * 1e9)

    def placed(what: str, thread: int, start: int, duration: int) -> str:
        begin = (shift + start) // _GRID_NANOSECONDS
        length = (shift + start + duration) // _GRID_NANOSECONDS - begin
        times = f'"ts":{begin / 8},"dur":{length / 8}'
        return f'{{"ph":"X","pid":{process},"tid":{thread},{times},{what}'

    def named(kind: str, thread: int, name: str) -> Iterator[str]:
        place = {"ph": "M", "pid": process, "tid": thread}
        yield _encode(place | {"name": f"{kind}_name", "args": {"name": units.printable(name)}})
        yield _encode(place | {"name": f"{kind}_sort_index", "args": {"sort_index": thread}})

    thread = next(numbers)
    yield from named(
        "process", thread, "flopsx" if timeline.rank is None else f"rank {timeline.rank}"
    )
    yield from named("thread", thread, "steps")
    for step in timeline.steps:
        what = _what(f"step {step.number}", "step", _of_step(profile, step, timeline.rank))
        yield placed(what, thread, step.start, step.duration)
    labels = [_what(label.name, label.kind, _of_label(label)) for label in timeline.labels]
    for track in timeline.tracks:
        thread = next(numbers)
        yield from named("thread", thread, track.name)
        for label, start, duration in zip(track.labels, track.starts, track.durations, strict=True):
            yield placed(labels[label], thread, start, duration)


def _what(name: str, kind: str, arguments: dict[str, Any]) -> str:
    """Returns the end of an event's JSON object: its name, category and arguments."""
    known = {
        key: units.printable(value) if isinstance(value, str) else value
        for key, value in arguments.items()
        if value is not None
    }
    return _encode({"name": units.printable(name), "cat": kind, "args": known})[1:]


def _of_label(label: Label) -> dict[str, Any]:
    detail = _DETAILS.get(label.kind, "detail")
    return {"module": label.module, "phase": label.phase, detail: label.detail}


def _of_step(profile: ProfileData, step: KeptStep, rank: int | None) -> dict[str, Any]:
    found: dict[str, Any] = {"index": step.number, "slowest": step.is_slowest}
    for slow in profile.slowest_steps:
        if slow.index == step.number and slow.rank in (None, rank) and slow.cause:
            found |= {
                "lost time": describe_cause(slow),
                "module": slow.module,
                "phase": slow.phase,
            }
    return found
