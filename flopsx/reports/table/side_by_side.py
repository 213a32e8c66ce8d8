"""Joins several profiles into one table, on the view's basis."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from string import digits
from typing import NamedTuple

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.overview import headline, measured
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table.basis import on_basis
from flopsx.reports.table.columns import as_lower_bound, asked_for, time_source
from flopsx.reports.table.folding import child_groups, number_builds, short_name
from flopsx.reports.table.grid import Grid, Series, filled, missing, series_of
from flopsx.reports.table.rows import Row, label_of, row_of
from flopsx.reports.table.selection import select, size_test, sort_key
from flopsx.reports.table.view import View
from flopsx.result.cost import total_cost
from flopsx.result.grouping import grouped
from flopsx.result.metrics import METRICS, add_up
from flopsx.result.node import Node

_Rows = dict[Hashable, Row]


class Comparison(NamedTuple):
    head: list[str]
    grid: Grid
    notes: list[str]
    view: View


def compare(profiles: Mapping[str, Analyzed], view: View, whole: bool = False) -> Comparison:
    """Joins profiles, which are keyed by their labels. Only a `whole` table is not folded or cut.

    A tree of depth 0 has only totals, so it gets a row for each profile.
    """
    of_ops = view.by in ("op", "shape")
    usual = ("calls", "macs", "time") if of_ops else ("params", "macs", "time", "memory")
    of_lines = ("host_seconds", "syncs") if view.by == "line" else None
    columns = asked_for(view.columns or of_lines or usual)[1:]
    shown = {label: on_basis(profile, view.per) for label, profile in profiles.items()}
    totals = {label: _total(profile, view) for label, profile in shown.items()}
    hidden = 0
    if view.by == "tree" and view.depth == 0:
        rows = [row._replace(name=label, label=label, detail="") for label, row in totals.items()]
        grid = Grid("profile", rows, [series_of(each, [*totals.values()]) for each in columns])
    else:
        found, keys, hidden = _joined(list(shown.values()), view, whole)
        cells = {
            label: [totals[label], *map(each.get, keys)]
            for label, each in zip(profiles, found, strict=True)
        }
        series = [series_of(each, cells[label], label) for each in columns for label in profiles]
        total = next(iter(totals.values()))._replace(detail="")
        grid = Grid(view.title, [total, *_named(found, keys, view)], series)
    if not (whole and view.columns):
        grid = grid._replace(series=_filled(grid.series, view))
    # A series without a tag has a row for each profile.
    low = {label for label, profile in profiles.items() if profile.analysis.is_lower_bound}
    grid = grid._replace(
        series=[
            each._replace(column=as_lower_bound(each.column))
            if each.tag in low or (low and not each.tag)
            else each
            for each in grid.series
        ]
    )
    has_ranks = any(profile.job for profile in profiles.values())
    basis = "in total" if view.per == "total" else "per step" + " and rank" * has_ranks
    head = [f"flopsx: {len(profiles)} profiles, {basis}"]
    for label, profile in profiles.items():
        totals_line = f"{label}: {headline(profile).removeprefix('flopsx: ')}."
        bound = ["Its counts and rates are lower bounds."] * (label in low)
        head.append(" ".join([totals_line, *bound, *measured(profile)]))
    notes = [f"The table sums {', '.join(view.summed_phases)}."] * bool(view.phases)
    notes += [f"Beside the total, there is only what matches {view.name!r}."] * bool(view.name)
    notes += [f"{units.plural(hidden, 'small row')} hidden: see --all."] * bool(hidden)
    return Comparison(head, grid, [*notes, *missing(view, grid.series), *_remarks(profiles)], view)


def _filled(series: Sequence[Series], view: View) -> list[Series]:
    """Leaves out the empty columns, but keeps zeros that stand beside another profile's figures."""
    kept = {each.column.key for each in filled(series, view)}
    return [each for each in series if each.column.key in kept and set(each.values) != {None}]


def _total(profile: Analyzed, view: View) -> Row:
    models, phases = profile.total.children, view.summed_phases
    shapes = models[0].output_shapes if len(models) == 1 else None
    row = row_of([replace(profile.total, output_shapes=shapes)], phases)._replace(
        name="total",
        detail=", ".join(each.type for each in models),
        bound=profile.analysis.roofline.nodes_bound([profile.total], phases),
    )
    if view.by in ("op", "shape"):
        row = row._replace(calls=sum(op.calls for op in profile.ops if op.phase in phases))
    return row


def _joined(
    profiles: Sequence[Analyzed], view: View, whole: bool
) -> tuple[list[_Rows], list[Hashable], int]:
    """Returns each profile's rows by key, the keys to show in order, and the number hidden."""
    folding = {key for each in profiles if view.folds and not whole for key in _folding(each.total)}
    found = [_rows(profile, view, folding) for profile in profiles]
    firsts: _Rows = {}
    large = set()
    for profile, rows in zip(profiles, found, strict=True):
        is_large = size_test(profile.total, view, view.summed_phases)
        large |= {key for key, row in rows.items() if whole or is_large(row)}
        firsts |= {key: row for key, row in rows.items() if key not in firsts}
    if view.by == "tree":
        shown = _depth_first(list(firsts), large)
    else:
        order = sort_key(view, profiles[0].total)
        shown = sorted((key for key in firsts if key in large), key=lambda key: order(firsts[key]))
    return found, shown, len(firsts) - len(shown)


def _block(child: Node, parent: Node) -> tuple[str, ...]:
    """Returns a key that the blocks of one list share, in every profile."""
    unnumbered = parent.name.translate(dict.fromkeys(map(ord, digits)))
    return unnumbered, short_name(child, parent).rstrip(digits), child.type


def _folding(total: Node) -> Iterator[tuple[str, ...]]:
    builds = number_builds(total)
    for parent in total.descendants():
        for _, nodes in child_groups([parent], builds):
            if len(nodes) > 1:
                yield _block(nodes[0], parent)


def _rows(profile: Analyzed, view: View, folding: set[tuple[str, ...]]) -> _Rows:
    """Returns a profile's rows by key. A module's key is its path, with a * for folded blocks."""
    paths: dict[int, tuple[tuple[str, str], ...]] = {
        id(model): ((model.name, ""),) for model in profile.total.children
    }
    for parent in profile.modules:
        for child in parent.children:
            name, block = short_name(child, parent), _block(child, parent)
            is_block = block in folding and block[1] != name
            step = (f"{block[1]}*", child.type) if is_block else (name, "")
            paths[id(child)] = (*paths[id(parent)], step)

    def key_of(row: Row) -> Hashable:
        if view.by == "class":
            return row.name
        return (row.nodes and paths.get(id(row.nodes[0]))) or f"{row.name} {row.detail}"

    return {key: _sum(rows) for key, rows in grouped(select(profile, view)[0], key_of).items()}


def _sum(rows: Sequence[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]
    bounds = {row.bound for row in rows}
    return rows[0]._replace(
        params=add_up([row.params for row in rows]),
        calls=sum(row.calls or 0 for row in rows),
        cost=total_cost(row.cost for row in rows),
        bound=bounds.pop() if len(bounds) == 1 else None,
        nodes=[node for row in rows for node in row.nodes],
    )


def _depth_first(keys: Sequence[Hashable], large: set[Hashable]) -> list[Hashable]:
    """Orders the keys: the large modules, each below its parent, and then the other rows."""
    paths = (key for key in keys if isinstance(key, tuple) and (key in large or len(key) == 1))
    children = grouped(paths, lambda path: path[:-1])
    order, pending = [], children.get((), [])[::-1]
    while pending:
        order.append(pending.pop())
        pending += children.get(order[-1], [])[::-1]
    return [*order, *(key for key in keys if not isinstance(key, tuple))]


def _named(found: Sequence[_Rows], keys: Sequence[Hashable], view: View) -> Iterator[Row]:
    """Yields the rows that supply the table's names. "×12/24" gives each profile's blocks."""
    last = {key[:-1]: key for key in keys if isinstance(key, tuple)}
    for key in keys:
        rows = [each.get(key) for each in found]
        row = next(filter(None, rows))._replace(nodes=())
        if not isinstance(key, tuple):
            yield row._replace(detail="") if view.by == "class" else row
            continue
        counts = [str(len(each.nodes)) if each else "0" for each in rows]
        times = f" ×{'/'.join(counts) if len(set(counts)) > 1 else counts[0]}"
        kind = row.detail if len({each.detail for each in rows if each}) == 1 else ""
        name = ".".join(filter(None, (step for step, _ in key))) or kind or label_of("")
        levels = range(1, len(key) if view.by == "tree" else 0)
        yield row._replace(
            name=name + times * any(block for _, block in key),
            label=(key[-1][0] or name) + times * bool(key[-1][1]),
            detail=kind,
            last_at_level=tuple(last[key[:n]] == key[: n + 1] for n in levels),
        )


def _remarks(profiles: Mapping[str, Analyzed]) -> Iterator[str]:
    timed = {label: each.total.all_phases for label, each in profiles.items()}
    clocks = {
        label: METRICS[time_source(cost)].title
        for label, cost in timed.items()
        if cost.seconds or cost.predicted_seconds
    }
    if set(clocks.values()) - {"host"}:
        yield f"Times are {', '.join(f'{kind} time in {label}' for label, kind in clocks.items())}."
    said = {label: remarks(profile, peaks=False) for label, profile in profiles.items()}
    common = [text for text in next(iter(said.values())) if all(text in s for s in said.values())]
    for label, texts in said.items():
        yield from (f"{label}: {text}" for text in texts if text not in common)
    yield from common
