"""Declares every figure that is measured.

A record, such as a `Cost` or an `Op`, carries a metric by having a field of the metric's name. The
code that adds, saves, merges, compares or shows records goes by these declarations.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Unit = Literal["count", "bytes", "seconds"]


class Metric(NamedTuple):
    """A figure that adds up over calls, modules and ranks. `title` heads its column.

    `known` says when the metric has a value: "counted" unless detail="module", "timed" unless the
    work ran on the meta device, and "measured" where a source of times supplied it. Reports and
    `diff` show a `listed` metric whenever a profile has it, and the others only where asked.
    """

    name: str
    title: str
    unit: Unit
    known: Literal["counted", "timed", "measured", "always"]
    listed: bool = True


METRICS = {
    metric.name: metric
    for metric in (
        Metric("calls", "calls", "count", "always", listed=False),
        Metric("macs", "MACs", "count", "counted", listed=False),
        Metric("flops", "FLOPs", "count", "counted", listed=False),
        Metric("bytes", "traffic", "bytes", "counted", listed=False),
        Metric("masked_macs", "masked", "count", "counted", listed=False),
        Metric("host_seconds", "host", "seconds", "timed", listed=False),
        Metric("device_seconds", "stream", "seconds", "measured", listed=False),
        Metric("device_wait_seconds", "waiting", "seconds", "always", listed=False),
        Metric("launch_seconds", "launching", "seconds", "measured", listed=False),
        Metric("kernel_seconds", "kernel", "seconds", "measured"),
        Metric("busy_seconds", "busy", "seconds", "measured", listed=False),
        Metric("shared_seconds", "shared", "seconds", "measured"),
        Metric("predicted_seconds", "predicted", "seconds", "measured"),
    )
}

# The metrics that can stand for the time of some work, the most accurate first.
CLOCKS = ("kernel_seconds", "device_seconds", "host_seconds")

# Kernels may run unseen during launches. Beyond this share of launch time, no rate is given.
MOST_LAUNCH_SHARE = 0.25


def add_up(values: Sequence[Any]) -> Any:
    """The sum of the values that were measured, or None if none was."""
    if not (unknown := values.count(None)):
        return sum(values)
    return None if unknown == len(values) else sum(each for each in values if each is not None)


def clock_of(record: object) -> str:
    """The field that has a record's time. Times of different clocks overlap, and do not add up."""
    for name in CLOCKS:
        if getattr(record, name, None) is not None:
            return name
    return CLOCKS[-1]


def seconds_of(record: object) -> float | None:
    seconds: float | None = getattr(record, clock_of(record))
    return seconds


def device_seconds_of(record: object) -> float | None:
    """The record's kernel time or stream time, or None if only the host was timed."""
    return None if clock_of(record) == CLOCKS[-1] else seconds_of(record)


def is_too_short_for_events(record: object) -> bool:
    """Whether the kernels were too short for events to time, so that the time is a lower bound."""
    launching: float | None = getattr(record, "launch_seconds", None)
    return bool(launching and launching > MOST_LAUNCH_SHARE * (seconds_of(record) or 0.0))


def rate_of(amount: float | None, record: object) -> float | None:
    """The amount for each second of the record's time, or None if either is not known."""
    seconds = None if is_too_short_for_events(record) else seconds_of(record)
    return amount / seconds if seconds and amount is not None else None
