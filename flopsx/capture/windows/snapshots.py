"""All the running totals at one moment. A profile is made of one, and a window of two."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from flopsx.result.steps import RunTimes

if TYPE_CHECKING:
    from flopsx.capture._native import Columns, Snapshot, StepReading

_KEY = ("scope", "phase", "name", "accuracy", "dtype", "device", "shapes")
_GRID = 2.0**40  # as for the times in a snapshot, so that differences add up exactly


class StepTotals(NamedTuple):
    """`positions` are the tokens under an attention mask, of which it hid `padding`."""

    steps: int
    wall_seconds: float
    samples: int | None
    tokens: int | None
    positions: int
    padding: int
    garbage_seconds: float
    overhead_seconds: float
    dropped_timings: int


class TotalsSnapshot(NamedTuple):
    """The readings are not totals: they cover what their cursor has not had yet."""

    snapshot: "Snapshot"
    totals: StepTotals
    run: RunTimes
    steps: "StepReading"
    tokens: "list[StepReading]"


class WindowCursor:
    """One who takes windows. The logs keep the steps that it has not had under its `number`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.last: TotalsSnapshot | None = None
        self.has_open_step = False  # the last window had it, since the profile had stopped


class Span(NamedTuple):
    """From the beginning, unless there is a `start`."""

    start: TotalsSnapshot | None
    end: TotalsSnapshot

    def totals(self) -> StepTotals:
        if self.start is None:
            return self.end.totals
        pairs = zip(self.end.totals, self.start.totals, strict=True)
        return StepTotals._make(
            None if now is None else max(0, now - (then or 0)) for now, then in pairs
        )

    def run(self) -> RunTimes:
        if self.start is None:
            return self.end.run
        pairs = zip(self.end.run, self.start.run, strict=True)
        return RunTimes._make(max(0.0, now - then) for now, then in pairs)

    def columns(self) -> "tuple[Columns, Columns]":
        """Those of the scopes, and of the rows."""
        scopes, rows = self.end.snapshot.columns()
        return scopes, rows if self.start is None else _gains(
            self.start.snapshot.columns()[1], rows
        )


def on_grid(seconds: float) -> float:
    return round(seconds * _GRID) / _GRID


def _gains(before: "Columns", after: "Columns") -> "Columns":
    """The rows that have changed, with what they have gained."""
    names = [name for name in after if name not in _KEY]
    earlier = dict(zip(_rows(before, _KEY), _rows(before, names), strict=True))
    rows = []
    for key, amounts in zip(_rows(after, _KEY), _rows(after, names), strict=True):
        if (known := earlier.get(key)) is None:
            rows.append(key + amounts)
        elif known != amounts:
            rows.append(key + tuple(map(_gain, names, amounts, known)))
    columns = zip(*rows, strict=True) if rows else [()] * len(after)
    return dict(zip((*_KEY, *names), columns, strict=True))


def _gain(column: str, now: Any, then: Any) -> Any:
    """Every column is a sum, apart from a collective's latest sequence number."""
    return now if column == "sequence" else now and max(0 * now, now - (then or 0))


def _rows(columns: "Columns", names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(columns[name] for name in names), strict=True)
