"""Chooses and orders a report's rows: the one place that filters, sorts, cuts and folds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.columns import COLUMNS, has_work, on_one_clock
from flopsx.reports.table.folding import child_groups, number_builds
from flopsx.reports.table.lines import name_of
from flopsx.reports.table.rows import OUTSIDE, Row, cost_of, inputs_of, row_of
from flopsx.reports.table.view import View
from flopsx.result.cost import PHASES, Cost, total_cost
from flopsx.result.grouping import grouped
from flopsx.result.metrics import is_too_short_for_events
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.parts.lines import by_line
from flopsx.units import where

_FEW_REGIONS = 12  # so many are all shown, however small


def select(profile: Analyzed, view: View, *, compact: bool = False) -> tuple[list[Row], int]:
    """Returns the rows of a view, and the number of modules or rows that are hidden.

    A tree's rows include their children. The rows of other views do not overlap, and sum to the
    total. The view's filter, order and depth always apply. A `compact` table also folds repeated
    blocks, and then hides the small rows.
    """
    total, phases = profile.total, view.summed_phases
    if view.by == "tree":
        shown = list(tree(total, view, compact, _branch_test(total, view) if compact else None))
        hidden = len(_matching(total, view)) - sum(len(row.nodes) for row in shown)
        regions = list(_regions(profile, view))
        if compact and len(regions) > _FEW_REGIONS:
            large = list(filter(_branch_test(total, view), regions))
            hidden, regions = hidden + len(regions) - len(large), large
        shown += [*_busy_outside(total, view), *regions]
    elif view.by == "line":
        found = _lines(profile, view)
        least = view.least_share * sum(row.cost.host_seconds or 0.0 for row in found) * compact
        shown = [row for row in found if row.syncs or (row.cost.host_seconds or 0.0) >= least]
        hidden = len(found) - len(shown)
    else:
        found = sorted(_flat(profile, view, compact), key=sort_key(view, total))
        shown = list(filter(size_test(total, view, phases), found)) if compact else found
        hidden = len(found) - len(shown)
    bound = profile.analysis.roofline.nodes_bound
    return [
        row._replace(bound=bound(row.nodes, phases, row.is_own)) if row.nodes else row
        for row in shown
    ], hidden


def tree(
    total: Node, view: View, fold: bool = False, is_shown: Callable[[Row], bool] | None = None
) -> Iterator[Row]:
    """Yields the modules' rows, parents before their children. The rows have no `bound` yet."""
    phases, kept = view.summed_phases, _matching(total, view)
    builds = number_builds(total) if fold and view.folds else {}

    def siblings(groups: Iterable[tuple[str, Sequence[Node]]]) -> list[Row]:
        rows = [
            row_of(nodes, phases)._replace(label=label)
            for label, nodes in groups
            if nodes[0].name in kept
        ]
        return sorted(rows, key=sort_key(view, total, "label")) if view.sort else rows

    pending = siblings((model.name, [model]) for model in total.children)[::-1]
    while pending:
        row = pending.pop()
        yield row
        if view.depth is not None and row.depth >= view.depth:
            continue
        children = list(filter(is_shown, siblings(child_groups(row.nodes, builds))))
        pending += [
            child._replace(last_at_level=(*row.last_at_level, child is children[-1]))
            for child in reversed(children)
        ]


def outside(total: Node, view: View) -> Iterator[Row]:
    """Yields the row of the work outside any module, if the view's filter matches it."""
    if view.matches(OUTSIDE):
        row = row_of([total], view.summed_phases, is_own=True)
        yield row._replace(name=OUTSIDE, detail="", params=None, calls=None, label=OUTSIDE)


def _matching(total: Node, view: View) -> set[str]:
    """Returns the names of the modules that the view's filter matches, and of their ancestors."""
    names: set[str] = set()
    for node in reversed(list(total.descendants())):
        if view.matches(node.name, node.type) or any(each.name in names for each in node.children):
            names.add(node.name)
    return names


def sort_key(view: View, total: Node, name_field: str = "name") -> Callable[[Row], Any]:
    """Returns a key that sorts rows by ascending name, or by descending amount."""
    if view.sort == "name":
        return attrgetter(name_field)
    keys = ("time", "flops") if view.sort in (None, "time") else (view.sort,)
    if view.by in ("op", "shape") and not (COLUMNS[keys[0]].per_phase or view.sort == "calls"):
        keys = ("time", "flops")  # an op has no parameters or memory
    values = [on_one_clock(COLUMNS[key], total).value for key in keys]
    return lambda row: [-(value(row) or 0) for value in values]


def size_test(total: Node, view: View, phases: Sequence[str]) -> Callable[[Row], bool]:
    """Returns a test of whether a row has enough of the time, FLOPs, parameters or memory."""
    whole = row_of([total], phases)
    columns = [on_one_clock(each, total) for each in COLUMNS.values() if each.graph]
    columns += [COLUMNS["device_wait_seconds"]] * is_too_short_for_events(whole.cost)
    sizes = [(each.value, each.value(whole)) for each in columns]

    def is_large(row: Row) -> bool:
        shares = [(value(row) or 0) / size for value, size in sizes if size]
        return max(shares, default=1) >= view.least_share

    return is_large


def _branch_test(total: Node, view: View) -> Callable[[Row], bool]:
    """A branch is shown if it is large over all phases, and has work in the view's phases."""
    is_large, hides_idle = size_test(total, view, PHASES), view.phases and view.least_share
    return lambda row: (not hides_idle or has_work(row.cost)) and is_large(row.in_phases(PHASES))


def _busy_outside(total: Node, view: View) -> list[Row]:
    rows = outside(total, view)
    return [row for row in rows if has_work(row.cost) or COLUMNS["memory"].value(row)]


def _regions(profile: Analyzed, view: View) -> Iterator[Row]:
    for region in profile.regions:
        if view.matches(region.name):
            row = row_of([region], view.summed_phases)
            yield row._replace(params=None, is_region=True, label=region.name)


def _flat(profile: Analyzed, view: View, fold: bool) -> Iterator[Row]:
    phases = view.summed_phases
    if view.by == "module":
        for row in tree(profile.total, replace(view, sort=None), fold):
            if view.matches(row.nodes[0].name, row.detail):
                # A module at the view's depth stands for all the modules below it.
                yield row_of(row.nodes, phases, row.depth != view.depth)._replace(label=row.label)
    elif view.by == "class":
        matching = (node for node in profile.modules if view.matches(node.name, node.type))
        for name, nodes in grouped(matching, lambda node: node.type).items():
            yield row_of(nodes, phases, is_own=True)._replace(name=name, detail=f"×{len(nodes)}")
    else:
        yield from _ops(profile, view)
        return
    yield from _busy_outside(profile.total, view)


def _ops(profile: Analyzed, view: View) -> Iterator[Row]:
    def heading(op: Op) -> tuple[str, str]:
        inputs = inputs_of(op) if view.by == "shape" else ""
        return op.name, f"uncounted {inputs}".strip() if op.accuracy == "uncounted" else inputs

    phases = view.summed_phases
    matching = (op for op in profile.ops if op.phase in phases and view.matches(op.name, op.module))
    for (name, detail), ops in grouped(matching, heading).items():
        cost, bound = total_cost(map(cost_of, ops)), profile.analysis.roofline.ops_bound(ops)
        yield Row(name, detail, None, sum(op.calls for op in ops), cost, bound)


def _lines(profile: Analyzed, view: View) -> list[Row]:
    lines = (x for x in profile.lines or () if view.matches(x.file, x.function, x.module))
    rows = [
        Row(
            *(name_of(each), f"{each.function}() {where(each.module)}", None, None),
            *(Cost(None, None, None, host_seconds=each.seconds), None),
            syncs=each.syncs,
        )
        for each in by_line(lines)
    ]
    is_by_time = view.sort in (None, "time")
    return rows if is_by_time else sorted(rows, key=sort_key(view, profile.total))
