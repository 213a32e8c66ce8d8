"""`merge()`, which reads one rank at a time and adds it to running totals."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from flopsx.combine.caveats import joined_caveats
from flopsx.combine.memory import MemoryMerger
from flopsx.combine.ranks.hangs import hang_of
from flopsx.combine.ranks.stages import renamed
from flopsx.combine.ranks.stragglers import RankTimes
from flopsx.combine.ranks.validation import RankValidator
from flopsx.combine.steps import SPLIT_MODEL, is_split, scaled_like, step_fields
from flopsx.combine.sums import OpSums, Sums
from flopsx.combine.timelines import Timelines
from flopsx.combine.trees import TreeMerger
from flopsx.combine.unused import UnusedMerger
from flopsx.result.caveat import Kind
from flopsx.result.environment import Trace
from flopsx.result.metrics import add_up
from flopsx.result.parts.lines import Line, OpLine, summed_lines
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Collective, Job
from flopsx.result.tables import combiners_of, nodes_in, rows_in
from flopsx.storage.document import TABLES, ProfileTables, tables_of
from flopsx.storage.files import PathLike
from flopsx.storage.values import SeenColumns

_Read = Callable[[PathLike, SeenColumns], ProfileTables]

_RENAMED = Kind(
    "shared names",
    "Modules of different stages share a name, so those of later stages have a suffix such as "
    "@stage1.",
)


def merge(profiles: Iterable[ProfileData | PathLike], partial: bool, read: _Read) -> ProfileData:
    if isinstance(profiles, ProfileData | str | os.PathLike):
        raise TypeError('merge() takes a list of profiles or paths, such as glob("p.rank*.json")')
    merger, stages = _Merger({}, read), []
    for index, each in enumerate(profiles):
        if merger.add(each, index) and (isinstance(each, ProfileData) or os.path.isfile(each)):
            stages.append(each)
    merged = merger.result(partial)
    # Only now is it known whether pipeline stages share names. If so, they are read again.
    if len(stages) == len(merger.ranks) and (names := merger.new_names()):
        merger = _Merger(names, read)
        for index, each in enumerate(stages):
            merger.add(each, index)
        merged = merger.result(partial)
    return merged


def _common(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


def _largest(values: Iterable[float | None]) -> float | None:
    return max((each for each in values if each is not None), default=None)


def _joined_traces(traces: Sequence[Trace]) -> Trace | None:
    if not traces:
        return None
    summed = ("kernels", "kernel_seconds", "copies", "copy_seconds", "backlog_busy_seconds")
    return Trace(
        **{name: sum(getattr(each, name) for each in traces) for name in summed},
        backlog_seconds=sum(each.backlog_seconds for each in traces) / len(traces),
        has_steps=all(each.has_steps for each in traces),
        has_stacks=any(each.has_stacks for each in traces),
    )


class _Merger:
    def __init__(self, names: Mapping[int, Mapping[str, str]], read: _Read) -> None:
        """`names` has new names for the modules of each rank."""
        self._names, self._read = names, read
        self._seen: SeenColumns = {}
        self._validator = RankValidator()
        self._model = TreeMerger()
        self._timing = RankTimes()
        self._unused = UnusedMerger()
        self._memories = MemoryMerger()
        self._timelines = Timelines()
        self._ops = OpSums()
        # A job can have hundreds of groups that do the same work, so those share a row. Such a row
        # has no group, and no sequence number either.
        key = ("name", "module", "phase", "group_size")
        self._collectives = Sums(key, {**combiners_of(Collective), "group": _common})
        summed = (name for name in TABLES["regions"] if name == "calls" or "." in name)
        first = dict.fromkeys(TABLES["regions"].keys() - {"name"}, itemgetter(0))
        self._regions = Sums(["name"], {**first, **dict.fromkeys(summed, add_up)})
        self._heads: dict[int, ProfileData] = {}
        self._lines: tuple[Line, ...] | None = None
        self._op_lines: dict[tuple[Any, ...], OpLine] = {}
        self._is_split = False

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._validator.ranks

    def new_names(self) -> dict[int, dict[str, str]]:
        return self._model.new_names()

    def add(self, profile: ProfileData | PathLike, index: int) -> bool:
        """Return whether the rank is a stage of a pipeline."""
        if isinstance(profile, ProfileData):
            tables, label = tables_of(profile), f"profiles[{index}]"
        elif isinstance(profile, str | os.PathLike):
            tables, label = self._read(profile, self._seen), os.fspath(profile)
        else:
            raise TypeError(f"merge() takes profiles or paths, not {type(profile).__name__}")
        rank = self._validator.admit(tables.head, label)
        if names := self._names.get(rank.number):
            tables = renamed(tables, names)
        tables = scaled_like(next(iter(self._heads.values()), tables.head), tables)
        head = tables.head
        if head.lines is not None:
            self._lines = summed_lines((*(self._lines or ()), *head.lines))
        self._op_lines = {each[:3]: each for each in head.op_lines} | self._op_lines
        parts: dict[str, Any] = dict.fromkeys(("timelines", "unused_parameters", "op_lines"), ())
        self._heads[rank.number] = replace(head, lines=None, **parts)
        self._model.add(tables, rank.number, rank.stages)
        self._timing.add(tables, rank.number)
        self._unused.add(tables, rank.number)
        self._memories.add(tables, rank.number)
        self._timelines.add(tables.head.timelines, rank.number)
        self._ops.add(tables.ops)
        self._collectives.add(tables.collectives)
        self._regions.add(tables.regions)
        self._is_split = self._is_split or is_split(tables)
        return bool(self._model.stages_of[rank.number])

    def result(self, partial: bool) -> ProfileData:
        self._validator.check_complete(partial)
        heads = [self._heads[rank] for rank in self._validator.ranks]
        total = self._model.total(self._memories.of_node)
        unused, partly_used = self._unused.split()
        # Ranks on different devices have no common peak, and their joined name matches no card.
        devices = sorted({name for head in heads if (name := head.environment.device_name)})
        spreads = self._timing.spreads([None, *(node.name for node in total.descendants())])
        collectives = rows_in(Collective, self._collectives.table())
        self._is_split |= len(set(self._model.stages_of.values())) > 1  # a hand-written pipeline
        has_work = any(head.samples or head.tokens for head in heads)
        caveats = (
            *self._validator.caveats(),
            *self._model.caveats(),
            *([_RENAMED()] if self._names else []),
            *self._memories.caveats(),
            *([SPLIT_MODEL()] if self._is_split and has_work else []),
            *self._timelines.caveats(),
            *joined_caveats(self._heads),
        )
        return ProfileData(
            total=total,
            regions=nodes_in(self._regions.table()),
            ops=self._ops.rows(),
            unused_parameters=unused,
            steps=max(head.steps for head in heads),
            wall_seconds=_largest(head.wall_seconds for head in heads),
            dropped_timings=sum(head.dropped_timings for head in heads),
            caveats=caveats,
            environment=replace(
                heads[0].environment,
                device_name=" + ".join(devices) or None,
                device_count=sum(head.environment.device_count for head in heads),
            ),
            hardware=heads[0].hardware if len(devices) < 2 else None,
            call=heads[0].call,
            overhead_seconds=_largest(head.overhead_seconds for head in heads),
            collectives=tuple(
                row if row.group else row._replace(sequence=None) for row in collectives
            ),
            recompile_seconds=sum(head.recompile_seconds for head in heads),
            memory=self._memories.highest(),
            trace=_joined_traces([head.trace for head in heads if head.trace]),
            timelines=self._timelines.joined(),
            lines=self._lines,
            op_lines=tuple(self._op_lines.values()),
            hang=hang_of(self._heads, self._validator.world_size),
            job=Job(
                self._validator.world_size,
                self._validator.ranks,
                tuple(spreads),
                tuple(self._timing.stragglers()),
                partly_used,
                tuple(self._timing.waits_for_data()),
                self._timing.times(),
            ),
            **step_fields(self._heads, self._is_split),
        )
