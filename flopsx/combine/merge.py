"""`merge()`, which reads one rank at a time and keeps only sums."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flopsx.combine.caveats import joined_caveats
from flopsx.combine.memory import Memories
from flopsx.combine.rank_tables import RankTables, RankTablesReader, tables_of
from flopsx.combine.steps import Steps
from flopsx.combine.stragglers import Timing
from flopsx.combine.tables import OpTable, Table
from flopsx.combine.timelines import Timelines
from flopsx.combine.trees import Model
from flopsx.combine.unused import Unused
from flopsx.combine.validation import RankValidator
from flopsx.result.cost import PHASES, PhaseCosts
from flopsx.result.node import Node
from flopsx.result.profile import ProfileData, notes_of
from flopsx.result.ranks import Collective, Job, Transfer
from flopsx.storage.files import PathLike


def merge(profiles: Iterable[ProfileData | PathLike], partial: bool) -> ProfileData:
    if isinstance(profiles, ProfileData | str | os.PathLike):
        raise TypeError('merge() takes a list of profiles or paths, such as glob("p.rank*.json")')
    merger, reader = _Merger(), None
    for index, each in enumerate(profiles):
        if isinstance(each, ProfileData):
            merger.add(tables_of(each, f"profiles[{index}]"))
        elif isinstance(each, str | os.PathLike):
            reader = reader or RankTablesReader()
            merger.add(reader.read(os.fspath(each)))
        else:
            raise TypeError(f"merge() takes profiles or paths, not {type(each).__name__}")
    return merger.result(partial)


class _Merger:
    def __init__(self) -> None:
        self._validator = RankValidator()
        self._model = Model()
        self._timing = Timing()
        self._unused = Unused()
        self._memories = Memories()
        self._steps = Steps()
        self._timelines = Timelines()
        self._ops = OpTable()
        self._collectives = Table(Collective)
        self._transfers = Table(Transfer)
        self._regions: dict[str, Node] = {}
        self._heads: dict[int, ProfileData] = {}

    def add(self, rank_tables: RankTables) -> None:
        rank = self._validator.admit(rank_tables)
        self._heads[rank.number] = replace(
            rank_tables.head, regions=(), transfers=(), timelines=(), unused_parameters=()
        )
        self._model.add(rank_tables, rank.number, rank.stages)
        self._timing.add(rank_tables, rank.number)
        self._unused.add(rank_tables, rank.number)
        self._memories.add(rank_tables, rank.number)
        self._steps.add(rank_tables, rank.number, self._heads[rank.number])
        self._timelines.add(rank_tables.head.timelines, rank.number)
        self._ops.add(rank_tables.ops)
        self._collectives.add(rank_tables.collectives)
        self._transfers.add(rank_tables.head.transfers)
        for region in rank_tables.head.regions:
            known = self._regions.get(region.name)
            self._regions[region.name] = _both(known, region) if known else region

    def result(self, partial: bool) -> ProfileData:
        self._validator.check_complete(partial)
        heads = [self._heads[rank] for rank in self._validator.ranks]
        total = self._model.total(self._memories.of_node)
        unused, partly_used = self._unused.split()
        walls = [head.wall_seconds for head in heads if head.wall_seconds is not None]
        overheads = [head.overhead_seconds for head in heads if head.overhead_seconds is not None]
        # Ranks on unlike devices have no peak in common, and the joined name matches none.
        devices = sorted({name for head in heads if (name := head.environment.device_name)})
        spreads = self._timing.spreads([None, *(node.name for node in total.descendants())])
        caveats = (
            *self._validator.caveats(),
            *self._model.caveats(),
            *self._memories.caveats(),
            *self._steps.caveats(),
            *self._timelines.caveats(),
            *joined_caveats(self._heads),
        )
        return ProfileData(
            total=total,
            regions=tuple(self._regions.values()),
            ops=tuple(self._ops.rows()),
            unused_parameters=unused,
            steps=max(head.steps for head in heads),
            wall_seconds=max(walls, default=None),
            dropped_timings=sum(head.dropped_timings for head in heads),
            notes=notes_of(caveats),
            caveats=caveats,
            environment=heads[0].environment._replace(
                device_name=" + ".join(devices) or None,
                device_count=sum(head.environment.device_count for head in heads),
            ),
            peaks=heads[0].peaks if len(devices) < 2 else None,
            hardware=heads[0].hardware if len(devices) < 2 else None,
            call=heads[0].call,
            overhead_seconds=max(overheads, default=None),
            collectives=tuple(self._collectives.rows()),
            transfers=tuple(self._transfers.rows()),
            memory=self._memories.highest(),
            timelines=self._timelines.joined(),
            job=Job(
                self._validator.world_size,
                self._validator.ranks,
                tuple(spreads),
                tuple(self._timing.stragglers()),
                partly_used,
                waits_for_data=tuple(self._timing.waits_for_data()),
            ),
            **self._steps.fields(),
        )


def _both(first: Node, second: Node) -> Node:
    def added(a: PhaseCosts, b: PhaseCosts) -> dict[str, Any]:
        return {phase: getattr(a, phase) + getattr(b, phase) for phase in PHASES}

    own = PhaseCosts(**added(first.own, second.own))
    return replace(first, calls=first.calls + second.calls, own=own, **added(first, second))
