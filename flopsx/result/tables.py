"""Records as tables of named columns, the form in which they are assembled, merged and saved.

A table of nodes lists parents before their children. It has a `parent` column of row indices, and a
column for each phase and metric, such as `forward.macs` and `own.forward.macs`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from flopsx.result.cost import COST_METRICS, PHASES, Cost, PhaseCosts
from flopsx.result.metrics import METRICS, add_up
from flopsx.result.node import Node

Columns = Mapping[str, Sequence[Any]]
Combiner = Callable[[Sequence[Any]], Any]
_Row = TypeVar("_Row", bound=tuple[Any, ...])

COST_COLUMNS = {f"{phase}.{metric.name}": metric for phase in PHASES for metric in COST_METRICS}
NODE_COLUMNS = [f.name for f in fields(Node) if f.name not in (*PHASES, "own", "children")]


def row_table(kind: Any, rows: Iterable[tuple[Any, ...]]) -> dict[str, Sequence[Any]]:
    """The table of named tuples of this kind, with a column for each field."""
    columns = list(zip(*rows, strict=True)) or [()] * len(kind._fields)
    return dict(zip(kind._fields, columns, strict=True))


def rows_in(kind: Any, table: Columns) -> tuple[Any, ...]:
    rows = zip(*(table[name] for name in kind._fields), strict=True)
    return tuple(map(tuple.__new__, repeat(kind), rows))


def node_table(*roots: Node) -> dict[str, Sequence[Any]]:
    """The table of these nodes and their descendants. A root's parent is None."""
    nodes = [node for root in roots for node in (root, *root.descendants())]
    parents = {id(child): index for index, node in enumerate(nodes) for child in node.children}
    names = (*NODE_COLUMNS, *COST_COLUMNS, *(f"own.{name}" for name in COST_COLUMNS))
    table = {name: tuple(map(attrgetter(name), nodes)) for name in names}
    return {"parent": tuple(parents.get(id(node)) for node in nodes), **table}


def nodes_in(table: Columns) -> tuple[Node, ...]:
    """The roots of a table of nodes, each with its descendants."""
    shared_cost = cache(Cost)  # most costs are empty, or equal the node's own

    def costs(prefix: str) -> list[list[Cost]]:
        names = ([f"{prefix}{phase}.{each.name}" for each in COST_METRICS] for phase in PHASES)
        return [list(map(shared_cost, *(table[name] for name in each))) for each in names]

    columns = {**table, **dict(zip(PHASES, costs(""), strict=True))}
    columns |= {"own": list(map(PhaseCosts, *costs("own."))), "children": table["parent"]}
    names = [each.name for each in fields(Node)]
    at, rows = names.index("children"), list(zip(*(columns[name] for name in names), strict=True))
    children: dict[int | None, list[Node]] = {}
    for index, row in reversed(list(enumerate(rows))):
        values: Any = (*row[:at], tuple(children.pop(index, ()))[::-1], *row[at + 1 :])
        children.setdefault(row[at], []).append(Node(*values))
    return tuple(children.get(None, ()))[::-1]


def add_into(totals: list[Any], targets: Iterable[int], values: Iterable[Any]) -> None:
    """Adds each value to the total at its target index. None means not measured."""
    for target, value in zip(targets, values, strict=True):
        if value is not None:
            total = totals[target]
            totals[target] = value if total is None else total + value


def with_descendants(own: Sequence[Any], parents: Sequence[Any]) -> Sequence[Any]:
    """For each node of a tree, the sum of its own value and those of its descendants."""
    if not own[0] and own.count(own[0]) == len(own):
        return own
    totals = list(own)
    add_into(totals, parents[:0:-1], map(totals.__getitem__, range(len(own) - 1, 0, -1)))
    return totals


def tree_of(table: Columns) -> Node:
    """The root of a table of nodes, with each inclusive cost summed from the own costs."""
    whole = {name: with_descendants(table[f"own.{name}"], table["parent"]) for name in COST_COLUMNS}
    return nodes_in({**table, **whole})[0]


def combiners_of(kind: Any) -> dict[str, Combiner]:
    """How each field combines when rows are joined. The other fields are the rows' key."""
    latest = {"sequence": lambda values: max(filter(None, values), default=None)}
    known: dict[str, Combiner] = {**dict.fromkeys(METRICS, add_up), **latest}
    return {name: known[name] for name in kind._fields if name in known}


def combine_rows(kind: Any, rows: Iterable[_Row]) -> tuple[_Row, ...]:
    """Joins the named tuples that have the same key."""
    combiners, given = combiners_of(kind), tuple(rows)
    key_of = itemgetter(*(at for at, name in enumerate(kind._fields) if name not in combiners))
    if len(set(map(key_of, given))) == len(given):
        return given
    groups: dict[Any, list[_Row]] = {}
    for row in given:
        groups.setdefault(key_of(row), []).append(row)

    def joined(alike: list[_Row]) -> _Row:
        columns = row_table(kind, alike).items()
        row: _Row = kind._make(combiners.get(name, itemgetter(0))(each) for name, each in columns)
        return row

    return tuple(joined(alike) if len(alike) > 1 else alike[0] for alike in groups.values())
