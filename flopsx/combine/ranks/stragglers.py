"""Compares the ranks' times, to find those that hold the others up.

All ranks wait for the slowest, so their steps are equally long. This module therefore compares
their times without the waits for communication.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import median_low

from flopsx.combine.ranks.shards import Name
from flopsx.result.cost import PHASES
from flopsx.result.environment import BACKLOG
from flopsx.result.metrics import clock_of
from flopsx.result.ranks import RankTime, Spread, Straggler
from flopsx.result.tables import module_names, with_descendants
from flopsx.storage.document import ProfileTables

# A rank that loses less of a step than this is not called a straggler.
_LEAST_SHARE = 0.1
_MOST_STRAGGLERS = 5


@dataclass(slots=True)
class _Samples:
    """One module's seconds per step on each rank that ran it, without and with its children."""

    ranks: list[int] = field(default_factory=list)
    own: MutableSequence[float] = field(default_factory=lambda: array("d"))
    whole: MutableSequence[float] = field(default_factory=lambda: array("d"))


class RankTimes:
    """Keeps every rank's time in each module, which medians need."""

    def __init__(self) -> None:
        self._samples: defaultdict[Name, _Samples] = defaultdict(_Samples)
        self._step_seconds = 0.0
        self._for_data: dict[int, float] = {}

    def add(self, tables: ProfileTables, rank: int) -> None:
        wall, steps = tables.head.wall_seconds, tables.head.steps
        if not wall or not steps:
            return
        run, warm_up = tables.head.run, tables.head.warm_up
        if run and (in_steps := run.in_steps):
            for_data = wall * run.data / in_steps - (warm_up.data_seconds if warm_up else 0.0)
            self._for_data[rank] = max(0.0, for_data) / steps
        # Set-up differs from rank to rank, and makes none of them a straggler.
        wall -= tables.head.trace.backlog_seconds if tables.head.trace else 0.0
        if (wall := wall - (warm_up.wall_seconds if warm_up else 0.0)) <= 0:
            return
        self._step_seconds = max(self._step_seconds, wall / steps)
        owns = [seconds / steps for seconds in _working_seconds(tables, wall)]
        wholes = with_descendants(owns, tables.nodes["parent"])
        for name, own, whole in zip(module_names(tables.nodes), owns, wholes, strict=True):
            if whole or name is None:
                samples = self._samples[name]
                samples.ranks.append(rank)
                samples.own.append(own)
                samples.whole.append(whole)

    def times(self) -> tuple[RankTime, ...]:
        steps = self._samples.get(None, _Samples())
        return tuple(sorted(map(RankTime, steps.ranks, steps.whole)))

    def spreads(self, order: Sequence[Name]) -> Iterator[Spread]:
        for name in order:
            if samples := self._samples.get(name):
                ranked = sorted(zip(samples.whole, samples.ranks, strict=True))
                chosen = ranked[0], ranked[(len(ranked) - 1) // 2], ranked[-1]
                yield Spread(name, len(ranked), *(RankTime(rank, time) for time, rank in chosen))

    def stragglers(self) -> Iterator[Straggler]:
        """The ranks that work much longer than the median rank, the slowest first."""
        steps = self._samples.get(None)
        if steps is None:
            return
        usual = median_low(steps.whole)
        slowest = sorted(zip(steps.whole, steps.ranks, strict=True), reverse=True)
        for seconds, rank in slowest[:_MOST_STRAGGLERS]:
            share = (seconds - usual) / self._step_seconds
            if share >= _LEAST_SHARE:
                module, lost = max(self._losses(rank), key=lambda loss: loss[1])
                yield Straggler(rank, seconds - usual, share, module, lost)

    def waits_for_data(self) -> Iterator[RankTime]:
        usual = median_low(self._for_data.values()) if self._for_data else 0.0
        for each in self.stragglers():
            if (longer := self._for_data.get(each.rank, 0.0) - usual) > 0:
                yield RankTime(each.rank, longer)

    def _losses(self, rank: int) -> Iterator[tuple[Name, float]]:
        for name, samples in self._samples.items():
            if rank in samples.ranks:
                # A module that no other rank runs, as in a pipeline stage, counts in full.
                usual = median_low(samples.own) if len(samples.ranks) > 1 else 0.0
                yield name, samples.own[samples.ranks.index(rank)] - usual


def _working_seconds(tables: ProfileTables, wall: float) -> list[float]:
    """Each node's own time without its waits. The total gets the wall time outside all modules."""
    clock = clock_of(tables.head.total.all_phases)
    names = module_names(tables.nodes)
    own = [0.0] * len(names)
    for column in filter(any, (tables.nodes[f"own.{phase}.{clock}"] for phase in PHASES)):
        own = [so_far + (seconds or 0.0) for so_far, seconds in zip(own, column, strict=True)]
    positions = {name: index for index, name in enumerate(names)}
    excesses = tables.head.warm_up.excesses if tables.head.warm_up else ()
    excess_of = attrgetter("host_seconds" if clock == "host_seconds" else "device_seconds")
    for each in (each for each in excesses if each.op is None):
        own[positions.get(each.module, 0)] -= excess_of(each)
    own[0] = wall - sum(own[1:])
    # NCCL's kernels run for as long as they wait for another rank, so their time is waiting too.
    waits = tables.collectives
    for name, module, seconds in zip(waits["name"], waits["module"], waits[clock], strict=True):
        own[positions.get(module, 0)] -= (name != BACKLOG and seconds) or 0.0
    collectives = set(waits["name"])
    for each in (each for each in excesses if each.op in collectives):
        own[positions.get(each.module, 0)] += excess_of(each)
    # Rounding, or work on several threads or streams at once, can make a time negative.
    return [seconds if seconds > 1e-12 else 0.0 for seconds in own]
