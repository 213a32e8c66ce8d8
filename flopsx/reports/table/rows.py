"""A row of a report's table, before any format has drawn it."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsx.result.cost import Cost, PhaseCosts, total_cost
from flopsx.result.node import Node

OUTSIDE = "(outside any module)"


class Row(NamedTuple):
    """`detail` is a module's class, the number of a class's modules, or the shapes of an op.

    It stands for `nodes`, without their children if `is_own`. An op's row has none. In a tree,
    `label` is the name within the parent, and `last_at_level` says of each ancestor below the top,
    and of the row itself, whether it is the last of its siblings.
    """

    name: str
    detail: str
    params: int | None
    calls: int | None
    cost: Cost
    bound: str | None
    nodes: Sequence[Node] = ()
    is_own: bool = False
    is_region: bool = False
    label: str = ""
    last_at_level: tuple[bool, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.last_at_level)

    @property
    def is_folded(self) -> bool:
        """Whether it sums numbered blocks. Its name then has a * for their numbers."""
        return bool(self.label) and len(self.nodes) > 1

    def in_phases(self, phases: Sequence[str]) -> "Row":
        return self._replace(cost=summed(self.nodes, phases, self.is_own))


def row_of(
    name: str, detail: str, nodes: Sequence[Node], phases: Sequence[str], is_own: bool = False
) -> Row:
    params = sum(node.own_params if is_own else node.params for node in nodes)
    calls = sum(node.calls for node in nodes)
    return Row(name, detail, params, calls, summed(nodes, phases, is_own), None, nodes, is_own)


def summed(nodes: Sequence[Node], phases: Sequence[str], is_own: bool = False) -> Cost:
    parts: Sequence[PhaseCosts] = [node.own for node in nodes] if is_own else nodes
    costs: list[Cost] = [getattr(part, phase) for part in parts for phase in phases]
    return costs[0] if len(costs) == 1 else total_cost(costs)


def label_of(module: str | None) -> str:
    return OUTSIDE if module is None else module or "(top module)"
