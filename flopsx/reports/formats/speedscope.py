"""Flame graphs of the module tree, in the file format of speedscope."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary.overview import headline, summary_lines
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.table import columns, selection
from flopsx.reports.table.rows import Row, row_of
from flopsx.reports.table.view import View
from flopsx.result.cost import PHASES
from flopsx.result.node import Node

_Path = tuple[str, ...]


def render(profile: Analyzed, view: View) -> str:
    frames: dict[str, int] = {}
    stacks = [
        (row, [frames.setdefault(name, len(frames)) for name in path])
        for row, path in _paths(profile, view)
    ]
    graphs: list[dict[str, Any]] = []
    for column in columns.graphs(profile):
        weigh = column.value if column.per_phase else _held_once(profile.total, column)
        samples = [(stack, weight) for row, stack in stacks if (weight := weigh(row))]
        if samples:
            graphs.append(
                {
                    "type": "sampled",
                    "name": column.graph,
                    "unit": column.unit if column.unit in ("seconds", "bytes") else "none",
                    "startValue": 0,
                    "endValue": sum(weight for _, weight in samples),
                    "samples": [stack for stack, _ in samples],
                    "weights": [weight for _, weight in samples],
                }
            )
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "flopsx",
        "name": headline(profile),
        "notes": [*summary_lines(profile), *remarks(profile)],
        "shared": {"frames": [{"name": name} for name in frames]},
        "profiles": graphs,
    }
    return json.dumps(document, separators=(",", ":")) + "\n"


def _held_once(total: Node, column: columns.Column) -> Callable[[Row], int]:
    """Returns a function for a row's own amount. Tied weights count for their larger holder."""

    def amount(node: Node) -> int:
        return column.value(row_of([node], PHASES[:1])) or 0

    room = {id(total): amount(total)}
    for node in (total, *total.descendants()):
        for child in sorted(node.children, key=amount, reverse=True):
            room[id(child)] = min(amount(child), room[id(node)])
            room[id(node)] -= room[id(child)]
    return lambda row: room[id(row.nodes[0])]


def _paths(profile: Analyzed, view: View) -> Iterator[tuple[Row, _Path]]:
    """Yields each module's own row and its stack, which is cut off at the view's depth."""
    path: _Path = ()
    for row in selection.tree(profile.total, replace(view, depth=None, sort=None)):
        (node,) = row.nodes
        if view.depth is None or row.depth <= view.depth:
            path = (*path[: row.depth], f"{node.name} ({node.type})" if node.name else node.type)
        yield row_of(row.nodes, view.summed_phases, is_own=True), path
    for row in selection.outside(profile.total, view):
        yield row, (row.name,)
