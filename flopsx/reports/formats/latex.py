"""A table for papers: a `tabular` to `\\input`, which needs no package."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.overview import headline, summary_lines
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table.basis import describe_basis, on_basis
from flopsx.reports.table.columns import as_lower_bound
from flopsx.reports.table.grid import Grid, grid_of, hidden_notes, missing
from flopsx.reports.table.rows import Row
from flopsx.reports.table.selection import select
from flopsx.reports.table.side_by_side import Comparison
from flopsx.reports.table.view import View

_KEYS = ("params", "macs", "flops", "time")
_ESCAPES = {
    **{char: f"\\{char}" for char in "{}$&#_%"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "×": r"$\times$",
    "≥": r"$\geq$",
}
# Letters with a grave, acute, circumflex, tilde or diaeresis work in every engine and encoding.
_ACCENTED = re.compile("[AEIOUaeiou][\u0300\u0301\u0302\u0308]|[ANOano]\u0303")
# The rules are those of booktabs, if the document uses it.
_RULES = "".join(rf"\providecommand{{\{at}rule}}{{\hline}}" for at in ("top", "mid", "bottom"))
# pdfLaTeX stops at a character that it does not know, so there the code point is printed instead.
_GLYPH = r"\providecommand{\flopsxglyph}[2]{\ifdefined\Umathchar#1\else[U+#2]\fi}"
_DEEPEST_INDENT = 16


def render(profile: Analyzed, view: View) -> str:
    figures = on_basis(profile, view.per)
    shown, hidden = select(figures, view, compact=True)
    grid = grid_of(figures, view, shown, *_KEYS)
    if view.by == "tree":
        # The work outside the model gets no row of zeros.
        rows = [r for r in shown if not r.is_own or any(s.column.value(r) for s in grid.series)]
        grid = grid_of(figures, view, rows, *_KEYS)
    if profile.steps > 1 or profile.job:  # a reader of the paper does not see the comments
        grid = grid._replace(title=f"{grid.title}, in {describe_basis(profile, view.per)}")
    if profile.analysis.is_lower_bound:
        marked = [each._replace(column=as_lower_bound(each.column)) for each in grid.series]
        grid = grid._replace(series=marked)
    notes = [
        headline(profile),
        *summary_lines(profile),
        f"Phases: {', '.join(view.summed_phases)}.",
    ]
    notes += hidden_notes(hidden)
    return _document([*notes, *missing(view, grid.series), *remarks(profile)], grid, view)


def render_several(comparison: Comparison) -> str:
    head, grid, notes, view = comparison
    return _document([*head, *notes], grid, view)


def _document(notes: Sequence[str], grid: Grid, view: View) -> str:
    names = (_name(row, view) for row in grid.rows)
    cells = (map(_text, each.texts) for each in grid.series)
    table = [
        rf"\begin{{tabular}}{{l{''.join('l' if each.is_text else 'r' for each in grid.series)}}}",
        r"\toprule",
        *map(_line, _headings(grid)),
        r"\midrule",
        *map(_line, zip(names, *cells, strict=True)),
        r"\bottomrule",
        r"\end{tabular}}%",
    ]
    macros = _RULES + _GLYPH * any(r"\flopsxglyph" in line for line in table)
    comments = [f"% {units.printable(note)}" for note in notes]
    return "\n".join([*comments, f"{{{macros}%", *table, ""])


def _headings(grid: Grid) -> Iterator[list[str]]:
    titles = [_text(each.column.title) for each in grid.series]
    if any(each.tag for each in grid.series):
        spans = ((len(list(alike)), title) for title, alike in groupby(titles))
        yield ["", *(rf"\multicolumn{{{count}}}{{c}}{{{title}}}" for count, title in spans)]
        titles = [_text(each.tag) for each in grid.series]
    yield [grid.title, *titles]


def _name(row: Row, view: View) -> str:
    if view.by not in ("tree", "module") and "detail" not in (view.columns or ()):
        return _text(f"{row.name} {row.detail}".rstrip())
    if row.is_region:
        return _text(f"region {row.name}")
    if not row.depth:
        return _text(row.full_name)
    return rf"\hspace*{{{min(row.depth, _DEEPEST_INDENT)}em}}" + _text(row.label)


def _line(cells: Sequence[str]) -> str:
    # After \\ or a rule, a [ or a * would be taken for an argument.
    line = " & ".join(cells) + r" \\"
    return "{}" + line if line.lstrip().startswith(("[", "*", "(")) else line


def _text(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", units.printable(text))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # "--" and ",," would become ligatures


def _character(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    if char.isascii() or _ACCENTED.fullmatch(unicodedata.normalize("NFD", char)):
        return char
    return rf"\flopsxglyph{{{char}}}{{{ord(char):04X}}}"
