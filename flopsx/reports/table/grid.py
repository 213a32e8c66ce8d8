"""A table's cells, before a format has laid them out."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.columns import (
    AT_LEAST,
    COLUMNS,
    Column,
    asked_for,
    has_work,
    layout,
    on_one_clock,
)
from flopsx.reports.table.rows import Row
from flopsx.reports.table.view import View
from flopsx.result.metrics import is_too_short_for_events


class Series(NamedTuple):
    """A column with its cells. `tag` names the phase or the profile that the cells belong to."""

    column: Column
    tag: str
    values: Sequence[Any]
    texts: Sequence[str]

    @property
    def is_text(self) -> bool:
        return self.column.unit == "text"


class Grid(NamedTuple):
    """The rows and columns of a table. `title` is the heading above the rows' names."""

    title: str
    rows: Sequence[Row]
    series: Sequence[Series]


def columns_for(profile: Analyzed, view: View, *usual: str) -> list[Column]:
    """Returns the columns beside the name: the view's, or else the usual and listed ones."""
    if view.by == "line" and not view.columns:
        return [replace(COLUMNS["host_seconds"], title="time"), COLUMNS["syncs"]]
    columns = asked_for(view.columns)[1:] if view.columns else layout(profile, *usual)
    return [on_one_clock(column, profile.total) for column in columns]


def series_of(column: Column, rows: Sequence[Row | None], tag: str = "") -> Series:
    values = [column.value(row) if row else None for row in rows]
    return Series(column, tag, values, [_text(column, row) if row else "" for row in rows])


def filled(series: Iterable[Series], view: View) -> list[Series]:
    """Leaves out the empty columns. A column of zeros stays if the view asks for it."""
    if view.columns:
        return [each for each in series if any(value is not None for value in each.values)]
    return [each for each in series if any(each.values) or _has_bounds(each)]


def _has_bounds(series: Series) -> bool:
    return not series.is_text and any(AT_LEAST in text for text in series.texts)


def grid_of(profile: Analyzed, view: View, rows: Sequence[Row], *usual: str) -> Grid:
    """Returns a table in which each cell sums the view's phases."""
    series = (series_of(column, rows) for column in columns_for(profile, view, *usual))
    return Grid(view.title, rows, filled(series, view))


def missing(view: View, series: Iterable[Series]) -> list[str]:
    """Returns a sentence that names the requested columns that are left out, if there are any."""
    shown = {"name", *(each.column.key for each in series)}
    lacking = [COLUMNS[key].title for key in view.columns or () if key not in shown]
    return [f"Left out, since no row has a figure: {', '.join(lacking)}."] if lacking else []


def _text(column: Column, row: Row) -> str:
    """Returns a cell's text: blank if there is nothing to say, and "n/a" for an unknown count."""
    value = column.value(row)
    if column.per_phase and not has_work(row.cost):
        return ""
    if (
        column.key in ("time", "device_seconds")
        and value is not None
        and is_too_short_for_events(row.cost)
    ):
        return AT_LEAST + column.show(value)
    if column.key == "time" and not value:
        return ""  # another row has the time, as for fused attention's recomputation
    if value is None:
        return "n/a" if column.key in ("macs", "flops", "bytes") else ""
    if column.key in ("calls", "syncs"):
        return units.calls(value)
    return units.printable(column.show(value))


def hidden_notes(hidden: int) -> list[str]:
    return [f"{units.plural(hidden, 'small row')} hidden."] if hidden else []
