"""Joins the ranks' module trees by name, and counts each parameter once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import sub

from flopsx.combine.sums import Sums
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.memory import NodeMemory
from flopsx.result.metrics import add_up
from flopsx.result.node import SIZES, Node
from flopsx.result.op import Shapes
from flopsx.result.tables import COST_COLUMNS, Columns, tree_of, with_descendants

Name = str | None  # None is the total
_Stages = tuple[int, ...]

_NAMESAKES = Kind(
    "shared names",
    "Different modules share a name on different ranks, such as {subject!r}, so they share a row, "
    "and their parameters are added. Stages that keep the whole model's names stay apart.",
)


def names_in(nodes: Columns) -> tuple[Name, ...]:
    """The names of a table's nodes, as an op's `module` gives them."""
    return (None, *nodes["name"][1:])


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
    sizes: dict[tuple[_Stages, str, int], Sequence[int]] = field(default_factory=dict)
    ran_in: set[_Stages] = field(default_factory=set)


class Model:
    """The module tree of the whole job."""

    def __init__(self) -> None:
        self._modules: dict[Name, _Module] = {}
        summed = ("calls", *(f"own.{name}" for name in COST_COLUMNS))
        self._costs = Sums(["name"], dict.fromkeys(summed, add_up))
        self._last: tuple[object, ...] = ()
        self._last_rank = 0
        self._namesakes: list[str] = []

    def add(self, nodes: Columns, rank: int, stages: _Stages) -> None:
        names = names_in(nodes)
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
        sums = self._costs.table()
        rows = list(map({name: at for at, name in enumerate(sums["name"])}.__getitem__, names))
        return tree_of(
            {
                **{name: [column[row] for row in rows] for name, column in sums.items()},
                **{n: with_descendants(own, parents) for n, own in zip(SIZES, sizes, strict=True)},
                "name": ["total", *names[1:]],
                "parent": parents,
                "type": [each.type for each in modules],
                "local_params": [each.local_params for each in modules],
                "memory": list(map(memory_of, names)),
                "output_shapes": [each.output and each.output[1] for each in modules],
            }
        )

    def caveats(self) -> Iterator[Caveat]:
        """The caveats that `total()` has found."""
        if names := self._namesakes:
            yield _NAMESAKES(names[0], len(names))

    def _own_sizes(self, name: Name) -> Sequence[int]:
        # A stage may hold the whole model and run only its part.
        module = self._modules[name]
        sizes = [size for key, size in module.sizes.items() if key[0] in module.ran_in]
        if name is not None and sum(size[0] > 0 for size in sizes) > 1:
            self._namesakes.append(name)
        return list(map(sum, zip(*sizes, strict=True))) or next(iter(module.sizes.values()))
