"""A row of a report's table, before any format has drawn it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flopsx.reports.table.folding import common_name
from flopsx.result.cost import COST_METRICS, PHASES, Cost, PhaseCosts, total_cost
from flopsx.result.metrics import add_up
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.units import describe_shapes

OUTSIDE = "(outside any module)"
_NOT_COUNTED: dict[str, Any] = {each.name: None for each in COST_METRICS if each.known == "counted"}


class Row(NamedTuple):
    """A row that sums `nodes`, without their children if `is_own`. An op's row has no nodes.

    `detail` is a module's class, the number of a class's modules, or the shapes of an op. In a
    tree, `label` is the name within the parent. `last_at_level` says, for each ancestor below the
    top and for the row itself, whether that is the last of its siblings.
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
    syncs: float | None = None

    @property
    def depth(self) -> int:
        return len(self.last_at_level)

    @property
    def is_folded(self) -> bool:
        """Whether the row sums numbered blocks. Its name then has a * for their numbers."""
        return bool(self.label) and len(self.nodes) > 1

    @property
    def full_name(self) -> str:
        return f"{label_of(self.name)} ×{len(self.nodes)}" if self.is_folded else self.name

    def in_phases(self, phases: Sequence[str]) -> "Row":
        return self._replace(cost=_summed(self.nodes, phases, self.is_own))


def row_of(nodes: Sequence[Node], phases: Sequence[str] = PHASES, is_own: bool = False) -> Row:
    """Returns the row that sums these modules, named for what their names have in common."""
    name, kind = common_name(node.name for node in nodes), nodes[0].type
    params = add_up([node.own_params if is_own else node.params for node in nodes])
    calls, cost = sum(node.calls for node in nodes), _summed(nodes, phases, is_own)
    return Row(name or kind, kind, params, calls, cost, None, nodes, is_own)


def _summed(nodes: Sequence[Node], phases: Sequence[str], is_own: bool = False) -> Cost:
    parts: Sequence[PhaseCosts] = [node.own for node in nodes] if is_own else nodes
    costs: list[Cost] = [getattr(part, phase) for part in parts for phase in phases]
    return costs[0] if len(costs) == 1 else total_cost(costs)


def cost_of(op: Op) -> Cost:
    """Returns an op's cost, with None in place of the counts if the op has no formula."""
    return replace(op.cost, **_NOT_COUNTED) if op.accuracy == "uncounted" else op.cost


def inputs_of(op: Op) -> str:
    return " ".join(filter(None, [describe_shapes(op.shapes or ()), op.dtype]))


def label_of(module: str | None) -> str:
    """A pattern that begins with the blocks' numbers would not say what they are."""
    if module and module.partition(".")[0] == "*":
        return "numbered layers" if set(module) <= set("*.") else f"layers {module}"
    return OUTSIDE if module is None else module or "(top module)"
