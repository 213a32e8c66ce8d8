"""Joins the ranks' module trees by name, and counts each parameter once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import sub
from typing import Any

from flopsx.combine.rank_tables import RankTables, column
from flopsx.combine.sums import Sums
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.cost import COST_METRICS, PHASES, Cost, PhaseCosts
from flopsx.result.memory import NodeMemory
from flopsx.result.metrics import METRICS
from flopsx.result.node import Node
from flopsx.result.op import Shapes
from flopsx.result.rollup import roll_up

_Name = str | None  # None is the total
_Stages = tuple[int, ...]

_SIZES = ("params", "trainable_params", "active_params", "param_bytes")
_OWN = [(phase, metric) for phase in PHASES for metric in COST_METRICS]

_NAMESAKES = Kind(
    "shared names",
    "Different modules share a name on different ranks, such as {subject!r}, so they share a row, "
    "and their parameters are added. Stages that keep the whole model's names stay apart.",
)


@dataclass(slots=True)
class _Module:
    """`sizes` has what it adds to its children's sizes, which tied weights can make negative.

    Modules of one name are copies or shards of one another, unless their stage, type or size
    differs. So there is an entry for each of those.
    """

    parent: _Name
    type: str
    first_rank: tuple[int, int]  # with its position there, which gives the order of siblings
    local_params: int = 0
    output: tuple[int, Shapes] | None = None  # of the lowest rank that has seen one
    sizes: dict[tuple[_Stages, str, int], Sequence[int]] = field(default_factory=dict)
    ran_in: set[_Stages] = field(default_factory=set)


class Model:
    def __init__(self) -> None:
        self._modules: dict[_Name, _Module] = {}
        self._costs = Sums([METRICS["calls"], *(metric for _, metric in _OWN)])
        self._last: tuple[object, ...] = ()
        self._last_rank = 0
        self._namesakes: list[str] = []

    def add(self, rank_tables: RankTables, rank: int, stages: _Stages) -> None:
        names, calls = rank_tables.names, column(rank_tables.nodes, "calls")
        self._costs.add(
            [names], [calls, *(rank_tables.own[phase, each.name] for phase, each in _OWN)]
        )
        structure = [
            rank_tables.parents,
            *(column(rank_tables.nodes, name) for name in ("type", *_SIZES)),
        ]
        local_params = column(rank_tables.nodes, "local_params")
        layout = (names, structure, stages, calls, local_params)
        if layout == self._last and rank > self._last_rank:
            return
        if layout[:3] != self._last[:3]:
            self._add_structure(names, list(zip(*structure, strict=True)), stages, rank)
        self._last, self._last_rank = layout, rank
        for index, name in enumerate(names):
            module = self._modules[name]
            module.local_params = max(module.local_params, local_params[index])
            if rank < module.first_rank[0]:
                module.first_rank = (rank, index)
            shapes = rank_tables.nodes[index].output_shapes
            if shapes is not None and (module.output is None or rank < module.output[0]):
                module.output = (rank, shapes)
            if calls[index]:
                module.ran_in.add(stages)

    def total(self, memory_of: Callable[[_Name], NodeMemory | None]) -> Node:
        costs = self._costs.totals()
        children: dict[_Name, list[_Name]] = {name: [] for name in self._modules}
        for name, module in self._modules.items():
            if name is not None:
                children[module.parent].append(name)
                # One that is never called, such as a list, runs where its parent does.
                module.ran_in = module.ran_in or self._modules[module.parent].ran_in

        nodes: dict[_Name, Node] = {}
        for name, module in reversed(self._modules.items()):
            order = sorted(children[name], key=lambda child: self._modules[child].first_rank)
            below = tuple(map(nodes.pop, order))
            sizes = self._distinct_sizes(name, module)
            sizes += [[getattr(child, each) for each in _SIZES] for child in below]
            calls, *amounts = costs[(name,)]
            own = _phase_costs(amounts)
            whole: dict[str, Any] = dict(zip(PHASES, roll_up(own, below), strict=True))
            given: dict[str, Any] = dict(
                zip(_SIZES, map(sum, zip(*sizes, strict=True)), strict=True)
            )
            nodes[name] = Node(
                name="total" if name is None else name,
                type=module.type,
                calls=calls,
                own=own,
                children=below,
                local_params=module.local_params,
                memory=memory_of(name),
                output_shapes=module.output[1] if module.output else None,
                **(given | whole),
            )
        return nodes[None]

    def caveats(self) -> Iterator[Caveat]:
        """Call it after total()."""
        if names := self._namesakes:
            yield _NAMESAKES(names[-1], len(names))

    def _add_structure(
        self, names: Sequence[_Name], structure: Sequence[Any], stages: _Stages, rank: int
    ) -> None:
        """`structure` has each node's parent, type and sizes."""
        own = [row[2:] for row in structure]
        for parent, _, *sizes in structure[1:]:
            own[parent] = tuple(map(sub, own[parent], sizes))
        for index, (parent, kind, *_) in enumerate(structure):
            if names[index] not in self._modules:
                above = names[parent] if index else None
                self._modules[names[index]] = _Module(above, kind, (rank, index))
            self._modules[names[index]].sizes.setdefault((stages, kind, own[index][0]), own[index])

    def _distinct_sizes(self, name: _Name, module: _Module) -> list[Sequence[int]]:
        # A stage may hold the whole model and run only its part.
        sizes = [size for key, size in module.sizes.items() if key[0] in module.ran_in]
        if name is not None and sum(size[0] > 0 for size in sizes) > 1:
            self._namesakes.append(name)
        return sizes or [next(iter(module.sizes.values()))]


def _phase_costs(amounts: Sequence[Any]) -> PhaseCosts:
    fields: dict[str, dict[str, Any]] = {phase: {} for phase in PHASES}
    for (phase, metric), amount in zip(_OWN, amounts, strict=True):
        fields[phase][metric.name] = amount
    return PhaseCosts(**{phase: Cost(**each) for phase, each in fields.items()})
