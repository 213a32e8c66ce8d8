"""Snapshots of a session's running totals. A window is the difference between two of them."""

from collections.abc import Iterable, Iterator, Mapping
from operator import sub
from typing import Any, NamedTuple

from flopsx.capture.native import native
from flopsx.result.tables import Columns

_KEY = ("scope", "phase", "name", "accuracy", "dtype", "device", "shapes")
_ON_DEVICE = (
    *("device_seconds", "device_wait_seconds", "launch_seconds"),
    *("kernel_seconds", "busy_seconds"),
)
_GRID = 2.0**40  # the extension rounds times to this grid too, so that windows add up exactly


class TotalsSnapshot(NamedTuple):
    """A copy of the extension's table, and the probes' values. `since` is subtracted from both."""

    table: native.Snapshot
    of_probes: Mapping[str, Any]
    since: "TotalsSnapshot | None" = None

    def values(self) -> Mapping[str, Any]:
        if self.since is None:
            return self.of_probes
        before = self.since.of_probes
        return {name: _increase(name, now, before[name]) for name, now in self.of_probes.items()}

    def columns(self) -> tuple[Columns, Columns]:
        """Return the table of scopes and the table of rows."""
        scopes, rows = self.table.columns()
        return scopes, _changed(self.since.table.columns()[1], rows) if self.since else rows


class WindowCursor:
    """Where the previous window ended. The step logs keep later steps under the cursor's number."""

    def __init__(self, number: int | None) -> None:
        """A `number` of None is for the whole profile."""
        self.number = number
        self.has_open_step = False  # the previous window included it, as the profile had stopped
        self._last: TotalsSnapshot | None = None

    def advance(self, snapshot: TotalsSnapshot) -> TotalsSnapshot:
        window, self._last = snapshot._replace(since=self._last), snapshot
        return window


def on_grid(seconds: float) -> float:
    return round(seconds * _GRID) / _GRID


def rows_until(earlier: Columns, final: Columns) -> Columns:
    """Return the earlier rows with their share of the final device times, which arrive late."""
    names = ("calls", *_ON_DEVICE)
    latest = dict(zip(_rows(final, _KEY), _rows(final, names), strict=True))
    rows = [latest[key] for key in _rows(earlier, _KEY)]
    shares = [
        calls / row[0] if row[0] else 1.0 for calls, row in zip(earlier["calls"], rows, strict=True)
    ]
    times = {
        name: [
            row[at] and on_grid(row[at] * share) for row, share in zip(rows, shares, strict=True)
        ]
        for at, name in enumerate(_ON_DEVICE, 1)
    }
    return {**earlier, **times}


def _changed(before: Columns, after: Columns) -> Columns:
    """Return the rows that have changed, with the increase of each figure."""
    names = [name for name in after if name not in _KEY]
    earlier = dict(zip(_rows(before, _KEY), _rows(before, names), strict=True))
    rows = []
    for key, amounts in zip(_rows(after, _KEY), _rows(after, names), strict=True):
        if (known := earlier.get(key)) is None:
            rows.append(key + amounts)
        elif known != amounts:
            rows.append(key + tuple(map(_increase, names, amounts, known)))
    columns = zip(*rows, strict=True) if rows else [()] * len(after)
    return dict(zip((*_KEY, *names), columns, strict=True))


def _increase(name: str, now: Any, before: Any) -> Any:
    """Every number is a running total, apart from a collective's latest sequence number."""
    if name == "lines":
        return {key: tuple(map(sub, now[key], before.get(key, (0, 0, 0)))) for key in now}
    if name == "sequence" or not isinstance(now, int | float):
        return now
    return max(0 * now, now - (before or 0))


def _rows(columns: Columns, names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(columns[name] for name in names), strict=True)
