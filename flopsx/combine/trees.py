"""Joins the ranks' module trees by name, and counts each parameter once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import sub

from flopsx.combine.ranks.shards import Name, Shards, Stages
from flopsx.combine.ranks.stages import block_of
from flopsx.combine.sums import Sums
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.metrics import add_up
from flopsx.result.node import SIZES, Node
from flopsx.result.op import Shapes
from flopsx.result.parts.memory import NodeMemory
from flopsx.result.tables import COST_COLUMNS, module_names, tree_of, with_descendants
from flopsx.storage.document import ProfileTables

_ALL_SIZES = (*SIZES, "local_params")
_NAMESAKES = Kind(
    "shared names",
    "Different modules share a name on different ranks, such as {subject!r}, so they share a row, "
    "and their parameters are added.",
)


@dataclass(slots=True)
class _Module:
    """The modules that have one name, on all ranks.

    They are copies or shards of one another, unless their stage, type or size differs. `sizes` has
    each such variant's parameter counts without its children's. Tied weights can make those counts
    negative. `ran_in` has the pipeline stages of the ranks that called the module.
    """

    parent: Name
    type: str
    first_rank: tuple[int, int]  # with the module's position there, which orders siblings
    local_params: int = 0
    output: tuple[int, Shapes] | None = None  # the lowest rank that has output shapes, and those
    sizes: dict[tuple[Stages, str, int], Sequence[int]] = field(default_factory=dict)
    ran_in: set[Stages] = field(default_factory=set)


class TreeMerger:
    """The module tree of the whole job."""

    def __init__(self) -> None:
        self._modules: dict[Name, _Module] = {}
        summed = ("calls", *(f"own.{name}" for name in COST_COLUMNS))
        self._costs = Sums(["name"], dict.fromkeys(summed, add_up))
        self._last: tuple[object, ...] = ()
        self._last_rank = 0
        self._has_sizes = True
        self._namesakes: list[str] = []
        self._shards = Shards()
        self.stages_of: dict[int, Stages] = {}

    def add(self, tables: ProfileTables, rank: int, stages: Stages) -> None:
        nodes, names = tables.nodes, module_names(tables.nodes)
        if tables.head.total.params is None:  # as in a trace
            self._has_sizes = False
            nodes = {**nodes, **dict.fromkeys(_ALL_SIZES, (0,) * len(names))}
        stages = self.stages_of[rank] = self._shards.add(tables, names, stages)
        self._costs.add({**nodes, "name": names})
        structure = [nodes[name] for name in ("parent", "type", *SIZES)]
        layout = (names, structure, stages, nodes["calls"], nodes["local_params"])
        if layout == self._last and rank > self._last_rank:
            return  # most ranks repeat the tree of the rank before
        self._last, self._last_rank = layout, rank
        own = list(zip(*(nodes[name] for name in SIZES), strict=True))
        for parent, sizes in zip(nodes["parent"][1:], own[1:], strict=True):
            own[parent] = tuple(map(sub, own[parent], sizes))
        for index, (name, parent, kind) in enumerate(zip(names, *structure[:2], strict=True)):
            new = _Module(names[parent or 0], kind, (rank, index))
            module, shapes = self._modules.setdefault(name, new), nodes["output_shapes"][index]
            module.sizes.setdefault((stages, kind, own[index][0]), own[index])
            module.local_params = max(module.local_params, nodes["local_params"][index])
            module.first_rank = min(module.first_rank, (rank, index))
            if shapes is not None and (module.output is None or rank < module.output[0]):
                module.output = (rank, shapes)
            if nodes["calls"][index]:
                module.ran_in.add(stages)

    def total(self, memory_of: Callable[[Name], NodeMemory | None]) -> Node:
        depths: dict[Name, int] = {}
        for name, module in self._modules.items():
            depths[name] = depths.get(module.parent, 0) + 1
            # A module that is never called, such as a list, runs where its parent does.
            module.ran_in = module.ran_in or self._modules[module.parent].ran_in
        names = sorted(depths, key=lambda name: (depths[name], self._modules[name].first_rank))
        modules, indices = [self._modules[n] for n in names], {n: at for at, n in enumerate(names)}
        parents = [None, *(indices[each.parent] for each in modules[1:])]
        sizes = zip(*map(self._own_sizes, names), strict=True)
        wholes = [list(with_descendants(own, parents)) for own in sizes]
        for name, changes in self._shards.corrections(
            {name: module.parent for name, module in self._modules.items()},
            lambda name, stages: stages in self._modules[name].ran_in,
        ).items():
            for whole, change in zip(wholes, changes, strict=True):
                whole[indices[name]] = max(0, whole[indices[name]] + change)
        sums = self._costs.table()
        rows = list(map({name: at for at, name in enumerate(sums["name"])}.__getitem__, names))
        return tree_of(
            {
                **{name: [column[row] for row in rows] for name, column in sums.items()},
                **dict(zip(SIZES, wholes, strict=True)),
                "fingerprints": [()] * len(names),
                "name": ["total", *names[1:]],
                "parent": parents,
                "type": [each.type for each in modules],
                "local_params": [each.local_params for each in modules],
                "memory": list(map(memory_of, names)),
                "output_shapes": [each.output and each.output[1] for each in modules],
                **({} if self._has_sizes else dict.fromkeys(_ALL_SIZES, (None,) * len(names))),
            }
        )

    def caveats(self) -> Iterator[Caveat]:
        """The caveats that `total()` has found."""
        if names := self._namesakes:
            yield _NAMESAKES(names[0], len(names))
        yield from self._shards.caveats()

    def new_names(self) -> dict[int, dict[str, str]]:
        """If `total()` found stages that share names, return new names for each rank's modules."""
        shared = {n: each.ran_in for n, each in self._modules.items() if n and each.ran_in - {()}}
        blocks = {block_of(name) for name in self._namesakes if len(shared.get(name, ())) > 1}
        if not blocks:
            return {}
        blocks |= {name for name in shared if name[-1].isdecimal() and name == block_of(name)}
        order = list(dict.fromkeys(stages for _, stages in sorted(self.stages_of.items())))
        found: dict[Stages, dict[str, str]] = {stages: {} for stages in order}
        for block in blocks:
            for stages in sorted(shared.get(block, ()), key=order.index)[1:]:
                number = stages[0] if stages and stages[0] >= 0 else order.index(stages)
                found[stages][block] = f"{block}@stage{number}"
        return {rank: found[stages] for rank, stages in self.stages_of.items()}

    def _own_sizes(self, name: Name) -> Sequence[int]:
        # A stage may hold the whole model and run only its part.
        module = self._modules[name]
        sizes = [size for key, size in module.sizes.items() if key[0] in module.ran_in]
        # Several stages may hold both ends of a tie, which is taken off only once.
        sizes = [size for at, size in enumerate(sizes) if size[0] >= 0 or size not in sizes[:at]]
        if name is not None and sum(size[0] > 0 for size in sizes) > 1:
            self._namesakes.append(name)
        return list(map(sum, zip(*sizes, strict=True))) or next(iter(module.sizes.values()))
