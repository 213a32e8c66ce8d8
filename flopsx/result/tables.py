"""Records as tables of named columns, the form in which they are assembled, merged and saved.

A table of nodes lists parents before their children. It has a `parent` column of row indices, and a
column for each phase and metric, such as `forward.macs` and `own.forward.macs`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import compress, islice, repeat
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


def rows_in(kind: Any, table: Columns, chosen: Iterable[bool] | None = None) -> tuple[Any, ...]:
    rows = zip(*(table[name] for name in kind._fields), strict=True)
    return tuple(map(tuple.__new__, repeat(kind), compress(rows, chosen) if chosen else rows))


def node_table(*roots: Node) -> dict[str, Sequence[Any]]:
    """The table of these nodes and their descendants. A root's parent is None."""
    nodes = [node for root in roots for node in (root, *root.descendants())]
    parents = {id(child): index for index, node in enumerate(nodes) for child in node.children}
    names = (*NODE_COLUMNS, *COST_COLUMNS, *(f"own.{name}" for name in COST_COLUMNS))
    table = {name: tuple(map(attrgetter(name), nodes)) for name in names}
    return {"parent": tuple(parents.get(id(node)) for node in nodes), **table}


def nodes_in(table: Columns) -> tuple[Node, ...]:
    """The roots of a table of nodes, each with its descendants."""
    own = {phase: _costs(table, f"own.{phase}") for phase in PHASES}
    return _nodes(table, own, {phase: _costs(table, phase) for phase in PHASES})


def _costs(table: Columns, prefix: str) -> list[Cost]:
    columns = {each.name: table[f"{prefix}.{each.name}"] for each in COST_METRICS}
    count = len(columns["macs"])
    # A phase without work shares one cost among all nodes.
    is_constant = count and all(each.count(each[0]) == count for each in columns.values())
    return _records(Cost, columns, 1) * count if is_constant else _records(Cost, columns, count)


def _nodes(table: Columns, own: Columns, whole: Columns) -> tuple[Node, ...]:
    count = len(table["parent"])
    columns = {**whole, "own": _records(PhaseCosts, own, count), "children": [()] * count}
    nodes = _records(Node, columns | {name: table[name] for name in NODE_COLUMNS}, count)
    children = defaultdict(list)
    for node, parent in zip(nodes, table["parent"], strict=True):
        children[parent].append(node)
    roots = children.pop(None, ())
    for parent, below in children.items():
        object.__setattr__(nodes[parent], "children", tuple(below))
    return tuple(roots)


def _records(kind: Any, columns: Columns, count: int) -> list[Any]:
    """Fills the slots of frozen dataclasses by column, in a third of the constructor's time."""
    made = list(map(object.__new__, repeat(kind, count)))
    for name, column in columns.items():
        deque(map(getattr(kind, name).__set__, made, column), maxlen=0)
    return made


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
    add_into(totals, parents[:0:-1], islice(reversed(totals), len(own) - 1))
    return totals


def tree_of(table: Columns) -> Node:
    """The root of a table of nodes, with each inclusive cost summed from the own costs."""
    parents = table["parent"]
    inner = list(set(parents[1:]))
    own, whole = {}, {}
    for phase in PHASES:
        own[phase] = _costs(table, f"own.{phase}")
        whole[phase] = list(own[phase])  # a leaf shares its own cost
        names = (f"{phase}.{each.name}" for each in COST_METRICS)
        sums = {name: with_descendants(table[f"own.{name}"], parents) for name in names}
        of_inner = {name: list(map(each.__getitem__, inner)) for name, each in sums.items()}
        for index, cost in zip(inner, _costs(of_inner, phase), strict=True):
            whole[phase][index] = cost
    return _nodes(table, own, whole)[0]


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


def module_names(nodes: Columns) -> tuple[str | None, ...]:
    """The names of a table's nodes, as an op's `module` gives them."""
    return (None, *nodes["name"][1:])
