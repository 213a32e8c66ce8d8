"""Tells shards from replicas, and finds the weights that are tied across pipeline stages.

Equal names and sizes do not make two ranks' weights one. Their fingerprints decide, but only in a
job whose ranks exchange activations, since replicas can differ too: by their seeds or their steps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from flopsx.result.caveat import Caveat, Kind
from flopsx.result.node import SIZES
from flopsx.storage.document import ProfileTables

Name = str | None  # None is the total
Stages = tuple[int, ...]

_EXCHANGES = {"all_reduce", "reduce_scatter", "all_gather", "all_to_all"}
_MOST_SCALAR_BYTES = 16  # in a call that reduces a loss or a metric

_UNSURE = "unknown shards"
_DIFFERENT = Kind(
    _UNSURE,
    "The job's parameters are not known. Weights such as those of {subject!r} differ between "
    "ranks, but may be either shards or replicas. They count as replicas, so there may be more.",
)
_EQUAL = Kind(
    _UNSURE,
    "The job's parameters are not known. Its ranks exchange activations but began with equal "
    "weights. Those count as replicas, so there are more if they are shards with the same seed.",
)
_SHARDED_AGAIN = Kind(
    _UNSURE,
    "The job's parameters are not known. Modules such as {subject!r} exchange activations, and "
    "FSDP or ZeRO covers only some ranks. There are more if the other ranks hold other weights.",
)
_MAYBE_TIED = Kind(
    _UNSURE,
    "The job's parameters are not known. Weights such as those of {subject!r} began equal on "
    "several stages. They count for each stage, so there are fewer if they are tied.",
)


@dataclass(eq=False, slots=True)
class _Slot:
    """A weight's place in a stage, and what the ranks have there."""

    stages: Stages
    names: list[Name]  # several, if the weight is tied within a rank
    number: int
    sizes: Sequence[int]
    is_embedding: bool
    digests: set[int] = field(default_factory=set)
    layouts: int = 0  # a bit for each layout that has it
    shards: int = 1


class Shards:
    """Ranks with the same names and fingerprints have one layout, which is read only once."""

    def __init__(self) -> None:
        self._layouts: dict[int, Stages] = {}  # by hash
        self._slots: dict[tuple[object, ...], _Slot] = {}
        self._exchanges: set[tuple[Name, str, int]] = set()
        self._calls: set[int] = set()
        self._is_pipeline = self._has_logical_sizes = False
        self._all_reduce_gradients = True
        self._caveats: dict[Kind, Caveat] = {}

    def add(self, tables: ProfileTables, names: Sequence[Name], stages: Stages) -> Stages:
        """Return the rank's stages. Those of a hand-written pipeline get negative numbers."""
        if tables.head.rank and tables.head.rank.number == 0 and not stages:
            for module in _sharded_again(tables, tables.head.rank.world_size)[:1]:
                self._caveats[_SHARDED_AGAIN] = _SHARDED_AGAIN(module)
        if not any(fingerprints := tables.nodes["fingerprints"]):
            return stages
        self._calls.add(hash(tuple(map(bool, tables.nodes["calls"]))))
        if (layout := hash((names, tuple(fingerprints), stages))) not in self._layouts:
            exchanges = _exchanges_of(tables)
            self._exchanges |= exchanges
            reduces = _reduces_gradients(tables)
            self._all_reduce_gradients &= reduces
            if not reduces and not {"send", "recv"}.isdisjoint(tables.collectives["name"]):
                self._is_pipeline = True
                stages = stages or (() if exchanges else (-1 - len(self._layouts),))
            self._add_layout(tables, names, stages)
            self._layouts[layout] = stages
        return self._layouts[layout]

    def _add_layout(self, tables: ProfileTables, names: Sequence[Name], stages: Stages) -> None:
        nodes, slots = tables.nodes, dict[int, _Slot]()
        for name, kind, weights in zip(names, nodes["type"], nodes["fingerprints"], strict=True):
            own = sum(each[2] for each in weights)
            for index, (number, digest, *sizes) in enumerate(weights):
                if number not in slots:
                    new = _Slot(stages, [], number, sizes, "Embedding" in kind)
                    slots[number] = self._slots.setdefault((stages, name, kind, own, index), new)
                slot = slots[number]
                slot.names += [name] * (name not in slot.names)
                slot.layouts |= 1 << len(self._layouts)
                slot.digests |= {digest} - {0}
        self._has_logical_sizes |= (
            sum(each.sizes[0] for each in slots.values()) < nodes["params"][0]
        )

    def corrections(
        self, parents: Mapping[Name, Name], ran_in: Callable[[Name, Stages], bool]
    ) -> dict[Name, list[int]]:
        """Return what each module's SIZES lack when a weight counts once for its name and stage."""

        def lineage(names: Sequence[Name]) -> set[Name]:
            found: set[Name] = {None}
            for name in names:
                while name not in found:
                    found.add(name)
                    name = parents[name]
            return found

        slots = [e for e in self._slots.values() if any(ran_in(n, e.stages) for n in e.names)]
        self._count_shards(slots, lineage)
        changes: defaultdict[Name, list[int]] = defaultdict(lambda: [0] * len(SIZES))

        def change(name: Name, slot: _Slot, times: int) -> None:
            changes[name] = [a + times * b for a, b in zip(changes[name], slot.sizes, strict=True)]

        for slot in slots:
            for name in lineage(slot.names) if slot.shards > 1 else ():
                change(name, slot, slot.shards - 1)
        for tied in self._ties(slots) if self._is_pipeline else ():
            for name, count in Counter(n for slot in tied for n in lineage(slot.names)).items():
                change(name, tied[0], (1 - count) * tied[0].shards)
        return changes

    def caveats(self) -> Iterator[Caveat]:
        """The caveats that `corrections()` has found."""
        return iter(self._caveats.values())

    def _doubt(self, kind: Kind, slot: _Slot) -> None:
        self._caveats.setdefault(kind, kind(slot.names[0]))

    def _count_shards(
        self, slots: list[_Slot], lineage: Callable[[Sequence[Name]], set[Name]]
    ) -> None:
        if not slots or self._all_reduce_gradients:
            return
        groups = {(name == "all_to_all", size) for _, name, size in self._exchanges}
        most = math.inf if self._is_pipeline else math.prod(size for _, size in groups)
        for slot in slots:
            if len(slot.digests) > most:
                self._doubt(_DIFFERENT, slot)
            elif slot.digests:
                slot.shards = len(slot.digests)
        if all(len(slot.digests) < 2 for slot in slots):
            is_one_stage = self._is_pipeline and len(self._layouts) == len(self._calls) == 1
            if (self._exchanges or is_one_stage) and not self._has_logical_sizes:
                self._doubt(_EQUAL, slots[0])
            return

        # A constant, such as a bias of zeros, follows the nearest weights that say something. It is
        # whole on each rank if it lies outside an exchange, or is added to the sum over the ranks.
        fewest: dict[tuple[Stages, Name], int] = {}
        for slot in slots:
            for key in ((slot.stages, name) for name in lineage(slot.names) if slot.digests):
                fewest[key] = min(fewest.get(key, slot.shards), slot.shards)
        summing = {module for module, name, _ in self._exchanges if name != "all_gather"}
        around = lineage([module for module, _, _ in self._exchanges])
        for slot in (each for each in slots if not each.digests):
            known = (name for name in lineage(slot.names[:1]) if (slot.stages, name) in fewest)
            nearest = max(known, key=lambda name: -1 if name is None else len(name), default=None)
            if nearest not in (summing if nearest == slot.names[0] else around):
                slot.shards = fewest.get((slot.stages, nearest), 1)

    def _ties(self, slots: list[_Slot]) -> Iterator[list[_Slot]]:
        """Yield the equal weights of different stages, unless a seed or a copy explains them."""
        by_values = defaultdict(list)
        for slot in slots:
            if slot.digests:
                by_values[frozenset(slot.digests), slot.sizes[0]].append(slot)
        equal = [
            each
            for each in by_values.values()
            # A stage that holds both ends of a tie has counted it once already.
            if len(each) > 1 and any(len(slot.names) == 1 for slot in each)
            if not any(a.layouts & b.layouts for a, b in combinations(each, 2))
        ]
        others = [each for each in equal if not any(slot.is_embedding for slot in each)]
        is_one_module = len({each[0].names[0] for each in others}) == 1
        for each in equal:
            # Stages with the same seed have equal weights in the same positions.
            if each not in others or (is_one_module and len({e.number for e in each}) > 1):
                yield each
            else:
                self._doubt(_MAYBE_TIED, each[0])


def _exchanges_of(tables: ProfileTables) -> set[tuple[str, str, int]]:
    """The module, name and group size of each collective in a module's forward pass."""
    columns = (tables.collectives[name] for name in ("module", "name", "group_size", "phase"))
    return {
        (module, name, size or 2)
        for module, name, size, phase in zip(*columns, strict=True)
        if module is not None and phase == "forward" and name in _EXCHANGES and size != 1
    }


def _sharded_again(tables: ProfileTables, world_size: int) -> list[str]:
    """The modules that may have plain shards within those of FSDP, which have no fingerprints."""
    exchanges, total = _exchanges_of(tables), tables.head.total
    group = max((size for _, name, size in exchanges if name == "all_gather"), default=world_size)
    # DTensors in the other dimension would make a rank's share smaller than FSDP alone does.
    whole, local = total.params or 0, total.local_params or 0
    if group == world_size or not 0.9 * whole / group <= local < whole:
        return []
    return sorted(module for module, name, _ in exchanges if name != "all_gather")


def _reduces_gradients(tables: ProfileTables) -> bool:
    """Whether the program itself sums all its gradients over all ranks, as only replicas can."""
    head, total = tables.head, tables.head.total
    if not (total.trainable_params and total.backward.host_seconds and head.rank):
        return False
    columns = (tables.collectives[n] for n in ("name", "module", "group_size", "calls", "bytes"))
    rows = [
        row
        for row in zip(*columns, strict=True)
        if row[:3] == ("all_reduce", None, head.rank.world_size)
    ]
    size = max(1, (total.param_bytes or 0) * total.trainable_params // (total.params or 1))
    times, rest = divmod(sum(row[4] for row in rows), size)
    return times > 0 and rest <= _MOST_SCALAR_BYTES * sum(row[3] for row in rows)
