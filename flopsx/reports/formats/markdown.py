"""The report as Markdown, for pull requests and wikis."""

import re
from collections.abc import Iterable, Sequence

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.explanations import explanations
from flopsx.reports.summary.listings import listings
from flopsx.reports.summary.overview import title_and_summary
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table.basis import caption, on_basis
from flopsx.reports.table.grid import Grid, grid_of, hidden_notes, missing
from flopsx.reports.table.selection import select
from flopsx.reports.table.side_by_side import Comparison
from flopsx.reports.table.view import View

_KEYS = ("detail", "params", "calls", "macs", "flops", "time", "rate", "bound")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@]|:(?=\S)|(?<=www)\.")
# Matches the start of a line that Markdown would take for a list, or for a heading's underline.
_BLOCK = re.compile(r"^(\d*)((?<=\d)[.)](?!\d)|(?<!\d)[-+=])")


def render(profile: Analyzed, view: View) -> str:
    lines = _head(title_and_summary(profile))
    if findings := profile.analysis.findings:
        lines += [f"{rank}. {_prose(each.text)}" for rank, each in enumerate(findings, 1)] + [""]

    shown = on_basis(profile, view.per)
    chosen, hidden = select(shown, view, compact=True)
    grid = grid_of(shown, view, chosen, *_KEYS)
    lines += [_prose(caption(profile, view.per)), "", *_grid(grid)]
    for heading, titles, rows in listings(shown):
        lines += [f"### {_text(heading)}", "", *_table(titles, [False] * len(titles), rows)]

    notes = explanations(shown)
    notes += [f"The table sums these phases: {', '.join(view.summed_phases)}."] * bool(view.phases)
    notes += hidden_notes(hidden)
    notes += missing(view, grid.series)
    return "\n".join([*lines, *(f"- {_prose(each)}" for each in notes + remarks(profile)), ""])


def render_several(comparison: Comparison) -> str:
    head, grid, notes, _ = comparison
    return "\n".join([*_head(head), *_grid(grid), *(f"- {_prose(each)}" for each in notes), ""])


def _head(lines: Sequence[str]) -> list[str]:
    return [f"## {_text(lines[0])}\n", *(f"{_prose(each)}\n" for each in lines[1:])]


def _grid(grid: Grid) -> list[str]:
    titles = [f"{each.column.title} ({each.tag})".removesuffix(" ()") for each in grid.series]
    rows = zip(
        (row.full_name for row in grid.rows), *(each.texts for each in grid.series), strict=True
    )
    is_text = [True, *(each.is_text for each in grid.series)]
    return _table(["name", *titles], is_text, rows) if grid.rows else []


def _table(
    titles: Sequence[str], is_text: Sequence[bool], rows: Iterable[Sequence[str]]
) -> list[str]:
    head, *body = (f"| {' | '.join(map(_text, row))} |" for row in (titles, *rows))
    return [head, f"|---|{''.join('---|' if each else '--:|' for each in is_text[1:])}", *body, ""]


def _prose(text: str) -> str:
    return _BLOCK.sub(r"\1\\\2", _text(text).lstrip())


def _text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", units.printable(text))
