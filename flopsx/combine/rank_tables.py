"""One rank's profile, the same whether it was given as a `Profile` or as a file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from flopsx.result.cost import COST_METRICS, PHASES
from flopsx.result.profile import ProfileData


class RankTables(NamedTuple):
    """`head` is the profile without its modules, ops and collectives.

    The rows of the tables are the result's own types or the reader's mirrors of them, which have
    the same fields. `names`, `parents` and the columns of `own`, by phase and metric, run beside
    `nodes`. The first node is the total, whose name is None.
    """

    label: str
    head: ProfileData
    nodes: Sequence[Any]
    names: Sequence[str | None]
    parents: Sequence[Any]
    own: dict[tuple[str, str], list[Any]]
    ops: Sequence[Any]
    collectives: Sequence[Any]


def tables_of(profile: ProfileData, label: str) -> RankTables:
    nodes = [profile.total, *profile.modules]
    above = {id(child): index for index, node in enumerate(nodes) for child in node.children}
    head = replace(profile, total=replace(profile.total, children=()), ops=(), collectives=())
    return _sheet(label, head, nodes, [above.get(id(node)) for node in nodes], profile)


class RankTablesReader:
    def __init__(self) -> None:
        from flopsx.storage import reader  # only reading needs msgspec

        self._read, self._head_of = reader.Reader().read, reader.head_of

    def read(self, name: str) -> RankTables:
        document = self._read(name)
        parents = [None, *column(document.nodes[1:], "parent")]
        return _sheet(name, self._head_of(document), document.nodes, parents, document)


def column(records: Iterable[Any], name: str) -> list[Any]:
    return _column_getter(name)(records)


@cache
def _column_getter(field: str) -> Callable[[Iterable[Any]], list[Any]]:
    # Python reads a slot that is named in the code four times as fast as attrgetter does.
    getter: Callable[[Iterable[Any]], list[Any]] = eval(f"lambda rows: [r.{field} for r in rows]")
    return getter


def _sheet(
    label: str, head: ProfileData, nodes: Sequence[Any], parents: Sequence[Any], tables: Any
) -> RankTables:
    costs = [node.own or node for node in nodes]  # a file has `own` only where it differs
    by_phase = {phase: column(costs, phase) for phase in PHASES}
    own = {
        (phase, metric.name): column(by_phase[phase], metric.name)
        for phase in PHASES
        for metric in COST_METRICS
    }
    names = [None, *column(nodes[1:], "name")]
    return RankTables(label, head, nodes, names, parents, own, tables.ops, tables.collectives)
