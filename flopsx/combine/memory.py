"""Joins the ranks' memory figures. The rank with the highest peak stands for the job."""

from collections.abc import Iterator
from dataclasses import replace

from flopsx.result.caveat import Caveat, Kind
from flopsx.result.parts.memory import Memory, NodeMemory
from flopsx.result.ranks import describe_ranks
from flopsx.result.tables import module_names
from flopsx.storage.document import ProfileTables

_UNFOLLOWED = Kind("no memory", "Memory was not followed on {subject}, whose peak may be higher.")


class MemoryMerger:
    """A module's `at_peak_bytes` is that of the highest rank. Its other figures are maxima."""

    def __init__(self) -> None:
        self._ranks: dict[int, Memory] = {}
        self._without: list[int] = []
        self._highest = (-1, 0)
        self._at_peak: dict[str | None, int] = {}
        self._most: dict[str | None, tuple[int, ...]] = {}

    def add(self, tables: ProfileTables, rank: int) -> None:
        if (memory := tables.head.memory) is None:
            self._without.append(rank)
            return
        self._ranks[rank] = memory
        pairs = zip(module_names(tables.nodes), tables.nodes["memory"], strict=True)
        nodes = {name: each for name, each in pairs if each}
        for name, each in nodes.items():
            held = (each.activation_bytes, each.gradient_bytes, each.optimizer_bytes)
            self._most[name] = tuple(map(max, held, self._most.get(name, held)))
        if (memory.peak_bytes, -rank) > self._highest:
            self._highest = (memory.peak_bytes, -rank)
            self._at_peak = {name: each.at_peak_bytes for name, each in nodes.items()}

    def of_node(self, name: str | None) -> NodeMemory | None:
        if name not in self._most:
            return None
        activations, gradients, optimizer = self._most[name]
        return NodeMemory(activations, gradients, optimizer, self._at_peak.get(name, 0))

    def highest(self) -> Memory | None:
        """The memory of the rank with the highest peak, with any other rank's failure or growth."""
        ranks = sorted(self._ranks.items(), key=lambda pair: (-pair[1].peak_bytes, pair[0]))
        if not ranks:
            return None
        failures = (replace(e.out_of_memory, rank=rank) for rank, e in ranks if e.out_of_memory)
        return replace(
            ranks[0][1],
            rank=ranks[0][0],
            out_of_memory=next(failures, None),
            growth=next((each.growth for _, each in ranks if each.growth), None),
        )

    def caveats(self) -> Iterator[Caveat]:
        if self._ranks and self._without:
            yield _UNFOLLOWED(describe_ranks(self._without), len(self._without))
