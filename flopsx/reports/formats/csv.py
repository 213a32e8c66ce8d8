"""A table for spreadsheets and data frames, with every row and exact numbers."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.overview import headline, summary_lines
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table.basis import caption, on_basis
from flopsx.reports.table.columns import COLUMNS, asked_for, layout
from flopsx.reports.table.selection import select
from flopsx.reports.table.side_by_side import Comparison
from flopsx.reports.table.view import View

_KEYS = (
    *("name", "detail", "depth", "params", "calls"),
    *("macs", "flops", "bytes", "host_seconds", "device_seconds", "bound"),
)


def render(profile: Analyzed, view: View) -> str:
    per = view.per or "total"
    columns = asked_for(view.columns) if view.columns else layout(profile, *_KEYS)
    if view.by == "line" and not view.columns:
        columns = asked_for(["detail", "host_seconds", "syncs"])
    elif not view.columns and profile.total.all_phases.launch_seconds is not None:
        columns.append(COLUMNS["launch_seconds"])
    table = [
        [each.value(row) for each in columns] for row in select(on_basis(profile, per), view)[0]
    ]
    notes = [
        f"{headline(profile)}.",
        caption(profile, per),
        f"Phases: {', '.join(view.summed_phases)}.",
    ]
    notes += [*summary_lines(profile), *remarks(profile)]
    if view.columns and not (profile.analysis.is_lower_bound or profile.dropped_timings):
        notes = []  # write only the requested columns, unless figures are too low
    # The notes column has a fixed position, before any optional columns.
    place = len(columns if view.columns or view.by == "line" else _KEYS)
    return _write([each.key for each in columns], table, notes, place)


def render_several(comparison: Comparison) -> str:
    head, grid, notes, view = comparison
    header = [f"{each.column.key} ({each.tag})".removesuffix(" ()") for each in grid.series]
    of_ops = view.by in ("op", "shape")
    names = [f"{row.name} {row.detail}".rstrip() if of_ops else row.name for row in grid.rows]
    table = zip(names, *(each.values for each in grid.series), strict=True)
    return _write(
        ["name", *header], list(table), [f"{head[0]}.", *head[1:], *notes], len(header) + 1
    )


def _write(
    header: Sequence[str], table: Sequence[Sequence[Any]], notes: Sequence[str], place: int
) -> str:
    """Returns the CSV text. The notes go into a cell, since comment lines break CSV readers."""
    output = io.StringIO()
    # Text is always quoted, so that a locale's separator, such as ";", cannot start a new cell.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    for index, row in enumerate([header, *(table or [[None] * len(header)] * bool(notes))]):
        cells = list(row)
        if notes:
            cells.insert(place, {0: "notes", 1: " ".join(notes)}.get(index))
        writer.writerow([_inert(cell) if isinstance(cell, str) else cell for cell in cells])
    return output.getvalue()


def _inert(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    text = units.printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
