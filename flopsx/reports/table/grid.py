"""A table's cells, before a format has laid them out."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.columns import (
    COLUMNS,
    Column,
    asked_for,
    has_work,
    layout,
    named_by_clock,
)
from flopsx.reports.table.rows import Row
from flopsx.reports.table.view import View


class Series(NamedTuple):
    """A column with its cells. `tag` says whose they are: a phase's, or one profile's."""

    column: Column
    tag: str
    values: Sequence[Any]
    texts: Sequence[str]

    @property
    def is_text(self) -> bool:
        return self.column.unit == "text"


class Grid(NamedTuple):
    """`title` heads the rows' names."""

    title: str
    rows: Sequence[Row]
    series: Sequence[Series]


def columns_for(profile: Analyzed, view: View, *usual: str) -> list[Column]:
    """Those beside the name: the view's, or else the usual and the listed ones."""
    columns = asked_for(view.columns)[1:] if view.columns else layout(profile, *usual)
    return [named_by_clock(column, profile) for column in columns]


def series_of(column: Column, rows: Sequence[Row | None], tag: str = "") -> Series:
    values = [column.value(row) if row else None for row in rows]
    return Series(column, tag, values, [_text(column, row) if row else "" for row in rows])


def filled(series: Iterable[Series], view: View) -> list[Series]:
    """Leaves out the empty columns. One of zeros stays if it was asked for."""
    if view.columns:
        return [each for each in series if any(value is not None for value in each.values)]
    return [each for each in series if any(each.values)]


def grid_of(profile: Analyzed, view: View, rows: Sequence[Row], *usual: str) -> Grid:
    """With the sums of the view's phases."""
    series = (series_of(column, rows) for column in columns_for(profile, view, *usual))
    return Grid(view.title, rows, filled(series, view))


def missing(view: View, series: Iterable[Series]) -> list[str]:
    """Says which of the columns that were asked for are left out."""
    shown = {"name", *(each.column.key for each in series)}
    lacking = [COLUMNS[key].title for key in view.columns or () if key not in shown]
    return [f"Left out, since no row has a figure: {', '.join(lacking)}."] if lacking else []


def _text(column: Column, row: Row) -> str:
    """Blank where there is nothing to say, and "n/a" for a count that is not known."""
    value = column.value(row)
    if column.per_phase and not has_work(row.cost):
        return ""
    if column.key == "time" and not value:
        return ""  # it is in another row's, as that of fused attention's recomputation is
    if value is None:
        return "n/a" if column.key in ("macs", "flops", "bytes") else ""
    if column.key == "calls" and value % 1 and value < 100:
        return f"{value:.2g}"  # a step's share of them
    return units.printable(column.show(value))
