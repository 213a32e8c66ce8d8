"""The report for a terminal or a log."""

from collections.abc import Iterator

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.formats import terminal
from flopsx.reports.formats.text_tables import SHARED, TAGS, WAITING, cost_grid, phase_table, tables
from flopsx.reports.summary.explanations import explanations
from flopsx.reports.summary.listings import Listing, layouts, listings
from flopsx.reports.summary.overview import opening
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table.basis import caption, on_basis
from flopsx.reports.table.columns import MEMORY, device_clock, has_work
from flopsx.reports.table.grid import Grid, missing
from flopsx.reports.table.lines import line_remarks
from flopsx.reports.table.selection import select
from flopsx.reports.table.side_by_side import Comparison
from flopsx.reports.table.view import View

_MOST_LISTED = 8
_WIDEST_LABEL = 9
# Explains the kinds of time whose titles do not speak for themselves.
_CLOCK_REMARKS = {
    "device_seconds": ": how long events show the GPU to have worked",
    "kernel_seconds": ": how long the kernels, copies and fills ran",
}
# A profile in format 1 has no launch times, since its stream times include them.
_WITH_LAUNCHES = ": the device's, idle moments within ops included"
_MARKS = {
    WAITING: "where the GPU was mostly waiting for the host",
    SHARED: "times that include shared time",
}


def render(profile: Analyzed, view: View) -> str:
    shown = on_basis(profile, view.per)
    rows, hidden = select(shown, view, compact=True)
    grid = cost_grid(shown, rows, view)
    lines = [*terminal.prose(opening(profile)), ""]
    listed = list(listings(shown))
    if layouts(profile).rows:  # they are what a search was asked for
        lines += _listings([listed.pop(0)], view)
    if findings := profile.analysis.findings:
        lines += ["Findings", *terminal.numbered(each.text for each in findings), ""]
    if body := [*phase_table(shown), *tables(grid, view), *_listings(listed, view)]:
        lines += [*terminal.prose([caption(profile, view.per)]), *body]
    notes = [*explanations(shown), *_legend(shown, view, grid, hidden), *remarks(profile)]
    return "\n".join(lines + terminal.prose(notes))


def render_several(comparison: Comparison) -> str:
    head, grid, notes, view = comparison
    labels = list(dict.fromkeys(each.tag for each in grid.series))
    if terminal.widest(labels) > _WIDEST_LABEL:
        numbers = {label: f"#{number}" for number, label in enumerate(labels, 1)}
        head = [*head, ", ".join(f"{number} is {label}" for label, number in numbers.items()) + "."]
        grid = grid._replace(series=[each._replace(tag=numbers[each.tag]) for each in grid.series])
    return "\n".join([*terminal.prose(head), "", *tables(grid, view), *terminal.prose(notes)])


def _legend(profile: Analyzed, view: View, grid: Grid, hidden: int) -> Iterator[str]:
    is_tree = view.by == "tree"
    if view.by in ("module", "class") and grid.rows:
        yield "Rows do not overlap: a module's figures leave out those of its children's rows."
    if view.by == "line":
        yield from line_remarks(profile)
    if view.phases and not is_tree:
        yield f"The table sums {', '.join(view.summed_phases)}."
    for phase in view.phases or ():
        if not has_work(getattr(profile.total, phase)):
            columns = f", so there are no {TAGS[phase]} columns" if is_tree else ""
            yield f"No work ran in {phase}{columns}."
    if view.name is not None:
        yield f"{'The table has only what' if grid.rows else 'Nothing'} matches {view.name!r}."
    shortened = ["×N sums N blocks."] * any(row.is_folded for row in grid.rows)
    if hidden:
        what = "small or deep module" if is_tree else "small row"
        shortened.append(f"{units.plural(hidden, what)} hidden: see --all, or min_share=0.")
    if shortened:
        yield " ".join(shortened)
    yield from missing(view, grid.series) if grid.rows else ()
    if view.sort in [each.key for each in MEMORY] and profile.memory is None:
        yield "There is no memory to sort by: see --memory, or memory=True."
    if clock := device_clock(whole := profile.total.all_phases):
        has_launches = clock.name == "device_seconds" and whole.launch_seconds is None
        remark = _WITH_LAUNCHES if has_launches else _CLOCK_REMARKS.get(clock.name, "")
        yield f"Times and rates are {clock.title} time{remark}."
    times = "".join(
        text for each in grid.series if each.column.key == "time" for text in each.texts
    )
    yield from (f"{mark} marks {meaning}." for mark, meaning in _MARKS.items() if mark in times)


def _listings(listed: list[Listing], view: View) -> Iterator[str]:
    for heading, titles, rows in listed:
        shown = rows if view.min_share == 0 else rows[:_MOST_LISTED]
        more = f" (the first {len(shown)} of {len(rows):,}: see --all)" * (len(shown) < len(rows))
        yield from (*terminal.prose([heading + more]), *terminal.table([titles, *shown]), "")
