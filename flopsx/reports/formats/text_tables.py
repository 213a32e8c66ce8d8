"""The text report's tables of costs: by phase, as a tree, and flat."""

from collections.abc import Sequence
from itertools import groupby

from flopsx import units
from flopsx.analysis.roofline import is_waiting
from flopsx.analysis.summary import Analyzed
from flopsx.reports.formats.terminal import LEAST_NAME_WIDTH, WIDTH, table, widest, width_of
from flopsx.reports.table.columns import MEMORY, Column, device_clock, has_work
from flopsx.reports.table.grid import Grid, Series, columns_for, filled, grid_of, series_of
from flopsx.reports.table.rows import Row, row_of
from flopsx.reports.table.view import View
from flopsx.result.cost import PHASES
from flopsx.result.metrics import is_too_short_for_events

WAITING, SHARED = "*", "~"

_WORK = ("macs", "flops", "time", "rate")
TAGS = {"forward": "fwd", "backward": "bwd", "recompute": "rec", "optimizer": "opt"}
_MEMORY = [column.key for column in MEMORY]
_WIDEST_TEXT = 40
_MOST_WIDE_LEVELS = 16  # a deeper tree indents by one space a level
_LEVELS_A_LINE = 48


def phase_table(profile: Analyzed) -> list[str]:
    rows = [row_of([profile.total], [phase])._replace(name=phase) for phase in PHASES]
    rows = [row for row in rows if has_work(row.cost)]
    keys = [*_WORK, "bytes"]
    if clock := device_clock(profile.total.all_phases):
        times = ("device_seconds", "host_seconds", "device_wait_seconds")
        keys += [key for key in times if key != clock.name]
    series = [
        each for each in grid_of(profile, View(), rows, *keys).series if each.column.per_phase
    ]
    return _tables("phase", [row.name for row in rows], series) if series else []


def cost_grid(profile: Analyzed, rows: Sequence[Row], view: View) -> Grid:
    """Chooses the columns of the main table, and fills them."""
    if view.by == "tree":
        series, spare = _tree_series(profile, rows, view), ["macs"]
    else:
        columns = _columns(profile, view, "params", "calls", *_WORK, "byte_rate", "bound")
        series, spare = [_marked(each, rows) for each in columns], ["byte_rate", "macs"]
    series, room = filled(series, view), WIDTH - widest(_names(rows, view))
    # The spare columns give way to long names, one after the other.
    for key in () if view.columns else spare:
        if key != view.sort and _width([each for each in series if not each.column.listed]) > room:
            series = [each for each in series if each.column.key != key]
    return Grid(view.title, rows, series)


def _tree_series(profile: Analyzed, rows: Sequence[Row], view: View) -> list[Series]:
    phases = view.phases or (PHASES[:2] if has_work(profile.total.backward) else PHASES[:1])
    if len(phases) > 2:
        raise ValueError(f"the tree has room for one or two of {PHASES}, not {phases!r}")
    columns = _columns(profile, view, "params", *["calls"] * (len(phases) == 1), *_WORK)
    of_phase = {phase: [row.in_phases([phase]) for row in rows] for phase in phases}
    found: list[tuple[tuple[int, int], Series]] = []
    for column in columns:
        group = 2 if column.key in _MEMORY else int(column.listed)
        if column.per_phase and column.key != "bound":
            found += [
                ((group, index), _marked(column, of_phase[phase], TAGS[phase]))
                for index, phase in enumerate(phases)
            ]
        else:
            found.append(((group, -1), series_of(column, rows)))
    if not view.columns:
        found.sort(key=lambda pair: pair[0])
    return [each for _, each in found]


def tables(grid: Grid, view: View) -> list[str]:
    """Lays out a grid. Memory columns that do not fit get their own table, first if sorted by."""
    held = [each for each in grid.series if each.column.key in _MEMORY]
    rest = [each for each in grid.series if each.column.key not in _MEMORY]
    groups = [grid.series]
    if held and rest and _width(grid.series) > WIDTH - widest(_names(grid.rows, view)):
        groups = [held, rest] if view.sort in _MEMORY else [rest, held]
    lines: list[str] = []
    for group in groups:
        kept = [i for i, row in enumerate(grid.rows) if _says_something(row, i, group, view)]
        rows = [grid.rows[index] for index in kept]
        series = [each._replace(texts=[each.texts[index] for index in kept]) for each in group]
        names = _names(rows, view, room=WIDTH - _width(series))
        lines += _tables(grid.title, names, series) if rows else []
    return lines


def _says_something(row: Row, index: int, series: Sequence[Series], view: View) -> bool:
    """Whether to show a row: any module of a tree, and other rows if they have a figure."""
    is_branch = view.by == "tree" and not (row.is_own or row.is_region)
    return is_branch or not series or any(each.texts[index] for each in series)


def _columns(profile: Analyzed, view: View, *usual: str) -> list[Column]:
    """Returns the columns. Shared time is only a mark on the time, unless it is requested."""
    columns = columns_for(profile, view, *usual)
    return [each for each in columns if view.columns or each.key != "shared_seconds"]


def _marked(column: Column, rows: Sequence[Row], tag: str = "") -> Series:
    series = series_of(column, rows, tag)
    if column.key != "time":
        return series
    marks = (
        WAITING
        * bool(
            device_clock(row.cost)
            and is_waiting(row.cost)
            and not is_too_short_for_events(row.cost)
        )
        + SHARED * bool(row.cost.shared_seconds)
        for row in rows
    )
    texts = [text and mark + text for mark, text in zip(marks, series.texts, strict=True)]
    return series._replace(texts=texts)


def _width(series: Sequence[Series]) -> int:
    return sum(1 + widest(_cells(each)) for each in series)


def _cells(series: Series) -> list[str]:
    cells = [series.tag, series.column.title, *series.texts]
    if not series.is_text:
        return cells
    cells = [units.printable(cell) for cell in map(_fewer_shapes, cells)]
    width = min(widest(cells), _WIDEST_TEXT)
    return [cell + " " * (width - width_of(cell)) for cell in cells]


def _fewer_shapes(text: str) -> str:
    if len(text) <= _WIDEST_TEXT or "] [" not in text:
        return text
    return text[: max(text.find("] ["), text.rfind("] [", 0, _WIDEST_TEXT)) + 1] + " …"


def _tables(title: str, names: Sequence[str], series: Sequence[Series]) -> list[str]:
    """Lays out the columns. Those that would crowd out the names go into further tables below."""
    room = WIDTH - min(LEAST_NAME_WIDTH, widest([title, *names]))
    groups: list[list[Series]] = [[]]
    for _, alike in groupby(series, key=lambda each: each.column.key):
        run = list(alike)
        for part in [run] if _width(run) <= room else [[each] for each in run]:
            if groups[-1] and _width([*groups[-1], *part]) > room:
                groups.append([])
            groups[-1] += part
    lines: list[str] = []
    for group in groups:
        tags, *rows = zip(["", title, *names], *map(_cells, group), strict=True)
        lines += [*table([tags, *rows] if "".join(tags).strip() else rows), ""]
    return lines


def _names(rows: Sequence[Row], view: View, room: int = 0) -> list[str]:
    """Returns the text of each row's name. A module's class follows its name if there is room."""
    if "detail" in (view.columns or ()):
        rows = [row._replace(detail="") for row in rows]
    if view.by not in ("tree", "module"):
        return [f"{row.name} {row.detail}".rstrip() for row in rows]
    if view.by == "module":
        return [_with_class(row.full_name, row.detail, room) for row in rows]
    return [
        f"region {row.label}"
        if row.is_region
        else guides + _with_class(row.label or row.name, row.detail, room - len(guides))
        for row, guides in zip(rows, _guides(rows), strict=True)
    ]


def _with_class(name: str, kind: str, room: int) -> str:
    both = f"{name} ({kind})"
    return both if kind not in name and widest([both]) <= room else name


def _guides(rows: Sequence[Row]) -> list[str]:
    """Returns the tree lines before each name. In a very deep tree, "+48" replaces 48 levels."""
    space = " " * (max((row.depth for row in rows), default=0) <= _MOST_WIDE_LEVELS)
    found = []
    for row in rows:
        passed = max(0, row.depth - 1) // _LEVELS_A_LINE * _LEVELS_A_LINE
        levels = row.last_at_level[passed:]
        guides = f"+{passed} " if passed else ""
        guides += "".join((" " if last else "│") + space for last in levels[:-1])
        found.append(guides + ("└ " if levels[-1] else "├ ") if levels else "")
    return found
