"""Chooses and orders a report's rows: the one place that filters, sorts, cuts and folds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.columns import COLUMNS, has_work
from flopsx.reports.table.folding import Builds, child_groups, common_name, number_builds
from flopsx.reports.table.rows import OUTSIDE, Row, row_of
from flopsx.reports.table.view import View
from flopsx.result.cost import COST_METRICS, PHASES, total_cost
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.units import describe_shapes

_NOT_COUNTED: dict[str, Any] = {each.name: None for each in COST_METRICS if each.known == "counted"}


class Selection(NamedTuple):
    """`hidden` counts the small rows left out, or in an outline the small or deep modules."""

    rows: list[Row]
    hidden: int


def select(
    profile: Analyzed, view: View, *, hide_small: bool = False, outline: bool = False
) -> Selection:
    """A tree's rows include their children. The others do not overlap, and sum to the total.

    The view's filter, order and depth always apply. With `hide_small`, so does its least share,
    and the table by module folds repeated blocks first. An `outline` is a tree for reading: its
    repeated blocks are folded, and a branch is cut if it is small over all phases, or has no work
    in those that were asked for.
    """
    if view.by == "tree":
        found = list(tree(profile.total, view, outline))
        unseen = len(_matching(profile.total, view)) - sum(len(row.nodes) for row in found)
        found += [*_busy_outside(profile, view), *_regions(profile, view)]
        if outline:
            return Selection([_with_bound(profile, row, view) for row in found], unseen)
    elif view.by == "module":
        found = in_order(_modules(profile, view, hide_small), view)
    else:
        found = in_order((_classes if view.by == "class" else _ops)(profile, view), view)
    shown = found
    if hide_small:
        shown = list(filter(size_test(profile.total, view, view.summed_phases), found))
    return Selection([_with_bound(profile, row, view) for row in shown], len(found) - len(shown))


def tree(total: Node, view: View, outline: bool = False) -> Iterator[Row]:
    """The modules' rows, parents before their children, and without their bounds."""
    is_large = size_test(total, view, PHASES)

    def is_shown(row: Row) -> bool:
        is_idle = view.phases and view.least_share and not has_work(row.cost)
        return not is_idle and is_large(row.in_phases(PHASES))

    return _walk(total, view, outline, is_shown if outline else None)


def _walk(
    total: Node, view: View, fold: bool, is_shown: Callable[[Row], bool] | None = None
) -> Iterator[Row]:
    phases = view.summed_phases
    kept = _matching(total, view)
    builds: Builds | None = number_builds(total) if fold and view.folds else None

    def siblings(groups: Iterable[tuple[str, Sequence[Node]]]) -> list[Row]:
        rows = [
            _module_row(nodes, phases)._replace(label=label)
            for label, nodes in groups
            if nodes[0].name in kept
        ]
        return in_order(rows, view, name=lambda row: row.label) if view.sort else rows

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
    if view.matches(OUTSIDE):
        row = row_of(OUTSIDE, "", [total], view.summed_phases, is_own=True)
        yield row._replace(params=None, calls=None, label=OUTSIDE)


def _matching(total: Node, view: View) -> set[str]:
    """The names of the modules that the view's filter finds, and of their ancestors."""
    names: set[str] = set()
    for node in reversed(list(total.descendants())):
        if view.matches(node.name, node.type) or any(each.name in names for each in node.children):
            names.add(node.name)
    return names


def in_order(
    rows: Iterable[Row], view: View, name: Callable[[Row], str] = lambda row: row.name
) -> list[Row]:
    """Names go upward, and amounts downward."""
    if view.sort == "name":
        return sorted(rows, key=name)
    keys = ("time", "flops") if view.sort in (None, "time") else (view.sort,)
    values = [COLUMNS[key].value for key in keys]
    return sorted(rows, key=lambda row: [-(value(row) or 0) for value in values])


def size_test(total: Node, view: View, phases: Sequence[str]) -> Callable[[Row], bool]:
    """A row is large by its share of anything that a flame graph can show."""
    whole = row_of("", "", [total], phases)
    sizes = [(each.value, each.value(whole)) for each in COLUMNS.values() if each.graph]

    def is_large(row: Row) -> bool:
        shares = [(value(row) or 0) / size for value, size in sizes if size]
        return max(shares, default=1) >= view.least_share

    return is_large


def _with_bound(profile: Analyzed, row: Row, view: View) -> Row:
    roofline, phases, nodes = profile.analysis.roofline, view.summed_phases, row.nodes
    if not nodes:
        return row
    if len(nodes) == 1 and not row.is_own:
        return row._replace(bound=roofline.bound(nodes[0], phases))
    below = [] if row.is_own else [each for node in nodes for each in node.descendants()]
    return row._replace(bound=roofline.own_bound([*nodes, *below], phases))


def _module_row(nodes: Sequence[Node], phases: Sequence[str], is_own: bool = False) -> Row:
    name = common_name(node.name for node in nodes) if len(nodes) > 1 else nodes[0].name
    return row_of(name or nodes[0].type, nodes[0].type, nodes, phases, is_own)


def _busy_outside(profile: Analyzed, view: View) -> Iterator[Row]:
    return (
        row
        for row in outside(profile.total, view)
        if has_work(row.cost) or COLUMNS["memory"].value(row)
    )


def _regions(profile: Analyzed, view: View) -> Iterator[Row]:
    for region in profile.regions:
        if view.matches(region.name):
            row = _module_row([region], view.summed_phases)
            yield row._replace(params=None, is_region=True, label=region.name)


def _modules(profile: Analyzed, view: View, fold: bool) -> Iterator[Row]:
    """A module at the deepest level stands for all below it."""
    for row in _walk(profile.total, replace(view, sort=None), fold):
        if view.matches(row.nodes[0].name, row.detail):
            own = _module_row(row.nodes, view.summed_phases, is_own=row.depth != view.depth)
            yield own._replace(label=row.label)
    yield from _busy_outside(profile, view)


def _classes(profile: Analyzed, view: View) -> Iterator[Row]:
    classes: dict[str, list[Node]] = {}
    for node in profile.modules:
        if view.matches(node.name, node.type):
            classes.setdefault(node.type, []).append(node)
    for name, nodes in classes.items():
        yield row_of(name, f"×{len(nodes)}", nodes, view.summed_phases, is_own=True)
    yield from _busy_outside(profile, view)


def _ops(profile: Analyzed, view: View) -> Iterator[Row]:
    phases = view.summed_phases
    groups: dict[tuple[str, str], list[Op]] = {}
    for op in profile.ops:
        if op.phase in phases and view.matches(op.name, op.module):
            details = ["uncounted"] if op.accuracy == "uncounted" else []
            if view.by == "shape":
                details += filter(None, [describe_shapes(op.shapes or ()), op.dtype])
            groups.setdefault((op.name, " ".join(details)), []).append(op)
    for (name, detail), ops in groups.items():
        cost = total_cost(op.cost for op in ops)
        if ops[0].accuracy == "uncounted":
            cost = replace(cost, **_NOT_COUNTED)
        bound = profile.analysis.roofline.ops_bound(ops)
        yield Row(name, detail, None, sum(op.calls for op in ops), cost, bound)
