"""Every figure that is measured, declared once.

A record, such as a `Cost` or an `Op`, carries a metric by having a field of its name. All that
adds, saves, merges, compares or shows records goes by these declarations, and never by position.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Unit = Literal["count", "bytes", "seconds"]
# When it has a value: unless detail="module", unless the work ran on the meta device, where a
# source has measured it, or always.
Known = Literal["counted", "timed", "measured", "always"]


@dataclass(frozen=True, slots=True)
class Metric:
    """`title` heads its column.

    `diff` and the reports show a `listed` metric for any profile that has it. The others are
    shown only where a layout names them.
    """

    name: str
    title: str
    unit: Unit
    known: Known
    combines: Literal["sum", "max"] = "sum"
    listed: bool = True

    def combine(self, values: Sequence[Any]) -> Any:
        """None is what was not measured, and stays only if no value is known."""
        if None in values:
            values = [value for value in values if value is not None]
            if not values:
                return None
        return sum(values) if self.combines == "sum" else max(values)

    def combine_into(self, totals: list[Any], cells: Iterable[int], values: Iterable[Any]) -> None:
        """Combines each value with the total in its cell."""
        is_sum = self.combines == "sum"
        for cell, value in zip(cells, values, strict=True):
            if value is not None:
                if (total := totals[cell]) is None:
                    totals[cell] = value
                elif value:
                    totals[cell] = total + value if is_sum else max(total, value)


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
        Metric("kernel_seconds", "kernel", "seconds", "measured"),
        Metric("busy_seconds", "busy", "seconds", "measured", listed=False),
        Metric("shared_seconds", "shared", "seconds", "measured"),
        Metric("predicted_seconds", "predicted", "seconds", "measured"),
    )
}

# The clocks that can stand for "the time" of some work, the truest first.
CLOCKS = ("kernel_seconds", "device_seconds", "host_seconds")


def metrics_named(names: Iterable[str]) -> tuple[Metric, ...]:
    """Refuses a field that is no metric, which nothing would know how to combine."""
    names = tuple(names)
    if unknown := [name for name in names if name not in METRICS]:
        raise TypeError(f"declare {', '.join(unknown)} in flopsx/result/metrics.py")
    return tuple(METRICS[name] for name in names)


def combine_all(metrics: Sequence[Metric], columns: Iterable[Sequence[Any]]) -> list[Any]:
    """`combine` for each, without the call where all is known or nothing is."""
    return [
        (sum(values) if metric.combines == "sum" else max(values))
        if not (unknown := values.count(None))
        else None
        if unknown == len(values)
        else metric.combine(values)
        for metric, values in zip(metrics, columns, strict=True)
    ]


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
    """Its time if that is a device's, by either source."""
    return None if clock_of(record) == CLOCKS[-1] else seconds_of(record)
