"""Turns the ledger's summary into the memory of each module, and of the profile."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import NamedTuple

from flopsx.capture.assemble.places import Place
from flopsx.capture.memory.holdings import Holder
from flopsx.capture.memory.ledger import (
    EXCLUDED_PEAK,
    FAILED_ALLOCATION,
    STEP_PEAK,
    Device,
    MemorySnapshot,
    Owner,
    Samples,
    Summary,
)
from flopsx.capture.modules.sites import Site
from flopsx.capture.modules.tree import Branch, Tree
from flopsx.result.caveat import Kind
from flopsx.result.cost import PHASES
from flopsx.result.parts.memory import KINDS, Growth, Memory, NodeMemory, OutOfMemory
from flopsx.units import block_pattern, describe_bytes, where

_MOST_HOLDERS = 5
_ALWAYS_TRACKED = ("cpu", "meta")

_SILENT = Kind(
    "no memory", "Memory is not known: no allocation on {subject} was reported in an observed step."
)
_HIGHER_EXCLUDED = Kind("higher peak", "Work that is part of no step had a higher peak: {subject}.")
_GAPS = Kind("lost allocations", "flopsx ran short of memory itself, and missed some allocations.")


class MemoryReading(NamedTuple):
    summary: Summary
    holders: list[Holder]
    was_observed: bool
    failed: bool  # an out-of-memory error was seen
    failed_in: Site | None  # the module that raised it
    failed_in_optimizer: bool
    excluded_periods_are_steps: bool  # the excluded periods turned out to be part of the steps


class MemoryByBranch:
    """`memory` is None if the device that did most of the work reported no allocation."""

    def __init__(
        self,
        reading: MemoryReading,
        places: Mapping[int, Place],
        sites: Mapping[int, Site],
        tree: Tree,
        device_type: str | None,
    ) -> None:
        self._reading = reading
        self._summary = summary = reading.summary
        self._places = places
        self._top = tree.top
        self._branches = _branches_by_site(tree)
        self._sites = sites
        self._order = {site: index for index, site in enumerate(self._branches)}
        self.caveats = [_GAPS()] * summary.has_gaps
        self._by_branch: Sequence[Mapping[Branch, int]] = ()
        self.memory: Memory | None = None

        tracked = [
            each for each in summary.devices if each.has_reported or each.name in _ALWAYS_TRACKED
        ]
        main = [each for each in tracked if _type_of(each.name) == device_type]
        candidates = (
            (STEP_PEAK, EXCLUDED_PEAK) if reading.excluded_periods_are_steps else (STEP_PEAK,)
        )
        peaks = [
            (each, which) for each in main for which in candidates if each.snapshots[which].time
        ]
        # A job that failed before its first observed step has that failure to show.
        peaks = peaks or [
            (each, FAILED_ALLOCATION) for each in tracked if each.snapshots[FAILED_ALLOCATION].time
        ]
        if peaks:
            self._describe(*max(peaks, key=lambda peak: peak[0].snapshots[peak[1]].bytes))
        elif reading.failed or (reading.was_observed and device_type in _ALWAYS_TRACKED):
            self._by_branch = [{}] * len(fields(NodeMemory))
            by_kind, device = dict.fromkeys(KINDS, 0), device_type or "cpu"
            self.memory = Memory(0, None, None, by_kind, device, out_of_memory=self._failure())
        else:
            self.caveats.append(_SILENT(device_type))

    def of_branch(self, branch: Branch) -> NodeMemory | None:
        if not self._by_branch:
            return None
        return NodeMemory(*(figures.get(branch, 0) for figures in self._by_branch))

    def _describe(self, device: Device, which: int) -> None:
        snapshot, excluded = device.snapshots[which], device.snapshots[EXCLUDED_PEAK]
        by_kind, own = self._held(device, which)
        at_peak: Counter[Branch] = Counter()
        for branch, size in own.items():
            for each in _lineage(branch):
                at_peak[each] += size
        lineage = cache(lambda branches: {each for one in branches for each in _lineage(one)})
        branches_by_owner = [
            lineage(self._branches_of(owner)) if self._is_sampled(owner, device) else set()
            for owner in self._summary.owners
        ]
        self._by_branch = [
            *(_largest(each, branches_by_owner) for each in self._summary.samples),
            at_peak,
        ]
        self.memory = Memory(
            snapshot.bytes,
            *self._place_of(snapshot),
            by_kind,
            device.name,
            snapshot.reserved or None,
            self._growth(device),
            self._failure(),
            optimizer_peak_bytes=min(device.optimizer_peak, snapshot.bytes) or None,
        )
        if excluded.bytes > snapshot.bytes:
            place = where(self._place_of(excluded)[0])
            self.caveats.append(_HIGHER_EXCLUDED(f"{describe_bytes(excluded.bytes)}, {place}"))

    def _held(self, device: Device, which: int) -> tuple[dict[str, int], Counter[Branch]]:
        """Split the device's memory in a snapshot by kind, and by branch without its children."""
        parts = [
            (self._branches_of(owner)[0], kind, size)
            for owner in self._summary.owners
            # What a skipped step left behind is told apart only if that step failed.
            if owner.device == device.name and (which == FAILED_ALLOCATION or not owner.is_skipped)
            for kind, size in zip(KINDS, owner.held[which], strict=True)
            if size
        ]
        by_kind = dict.fromkeys(KINDS, 0)
        own: Counter[Branch] = Counter()
        # The allocator's total is the true one. The ledger's is larger if it missed a free, as on a
        # thread that runs no op. The excess is then taken from the shortest-lived kinds.
        left = device.snapshots[which].bytes
        order = {kind: index for index, kind in enumerate(KINDS)}
        for branch, kind, size in sorted(parts, key=lambda part: order[part[1]]):
            counted = min(size, left)
            by_kind[kind] += counted
            own[branch] += counted
            left -= counted
        by_kind["before"] += left
        own[self._top] += left
        return by_kind, own

    def _failure(self) -> OutOfMemory | None:
        raised_in = self._first_branch(self._reading.failed_in).module
        device = max(
            self._summary.devices,
            key=lambda each: each.snapshots[FAILED_ALLOCATION].time,
            default=None,
        )
        if device is None or not (snapshot := device.snapshots[FAILED_ALLOCATION]).time:
            return (
                OutOfMemory(None, None, raised_in, None, {}, ()) if self._reading.failed else None
            )
        by_kind, own = self._held(device, FAILED_ALLOCATION)
        module, phase = self._place_of(snapshot)
        if snapshot.is_skipped and module is None:
            module = raised_in
        holders = tuple(_by_pattern(own.items())[:_MOST_HOLDERS])
        return OutOfMemory(
            device.name, device.failed_request_bytes, module, phase, by_kind, holders
        )

    def _growth(self, device: Device) -> Growth | None:
        """Detect a leak. Uneven batches also set new highs, but ever more rarely, and fall too."""
        trend = device.trend
        is_steady = trend.highs >= 2 and 2 * trend.highs >= trend.ends
        if trend.bytes <= 0 or not (is_steady or (trend.highs >= 3 and not trend.falls)):
            return None
        owners = (each for each in self._summary.owners if each.device == device.name)
        owners = (each for each in owners if each.scope or not each.is_skipped)
        sources = _by_pattern((self._branches_of(each)[0], each.growth) for each in owners)
        module, size = sources[0] if sources else (None, 0)
        return Growth(trend.bytes, trend.steps, module, min(size, trend.bytes))

    def _place_of(self, snapshot: MemorySnapshot) -> tuple[str | None, str | None]:
        if not snapshot.is_placed:
            return None, None
        is_stepping = snapshot.is_skipped and self._reading.failed_in_optimizer
        phase = "optimizer" if is_stepping else PHASES[snapshot.phase]
        return self._branch_of(snapshot).module, phase

    def _branch_of(self, origin: MemorySnapshot | Owner) -> Branch:
        if origin.is_skipped:
            return self._first_branch(self._sites.get(origin.scope))
        return self._places[origin.scope].branch if origin.scope in self._places else self._top

    def _first_branch(self, site: Site | None) -> Branch:
        return self._branches.get(site.unwrapped(), [self._top])[0] if site else self._top

    def _branches_of(self, owner: Owner) -> tuple[Branch, ...]:
        """Return the owner's branches in module order. A tied parameter has several."""
        if owner.holder is None:
            return (self._branch_of(owner),)
        sites = {site.unwrapped() for site in self._reading.holders[owner.holder].sites}
        ordered = sorted(filter(self._order.__contains__, sites), key=self._order.__getitem__)
        return tuple(each for site in ordered for each in self._branches[site]) or (self._top,)

    def _is_sampled(self, owner: Owner, device: Device) -> bool:
        is_gathered = owner.holder is not None and self._reading.holders[owner.holder].is_gathered
        return _type_of(owner.device) == _type_of(device.name) and not is_gathered


def _branches_by_site(tree: Tree) -> dict[Site, list[Branch]]:
    found: dict[Site, list[Branch]] = {}
    pending = [tree.top]
    while pending:
        branch = pending.pop()
        pending += reversed(branch.children.values())
        if branch.site:
            found.setdefault(branch.site, []).append(branch)
    return found


def _lineage(branch: Branch | None) -> Iterator[Branch]:
    while branch:
        yield branch
        branch = branch.parent


def _largest(samples: Samples, branches_by_owner: Sequence[set[Branch]]) -> dict[Branch, int]:
    """Return, for each branch, the largest sampled sum of the owners at or below it."""
    found: dict[Branch, int] = {}
    for size, branches in zip(samples.largest, branches_by_owner, strict=False):
        for branch in branches if size else ():
            found[branch] = max(size, found.get(branch, 0))
    for sample in samples.kept:
        sums: Counter[Branch] = Counter()
        for size, branches in zip(sample, branches_by_owner, strict=False):
            for branch in branches if size else ():
                sums[branch] += size
        found |= {branch: size for branch, size in sums.items() if size > found[branch]}
    return found


def _by_pattern(sizes: Iterable[tuple[Branch, int]]) -> list[tuple[str | None, int]]:
    """Sort modules by size, largest first, and sum the same module of numbered blocks."""
    groups: dict[str | None, Counter[str | None]] = {}
    for branch, size in sizes:
        groups.setdefault(block_pattern(branch.module), Counter())[branch.module] += size
    parts = ((pattern, +group) for pattern, group in groups.items())
    named = [
        (pattern if len(group) > 1 else next(iter(group)), group.total())
        for pattern, group in parts
        if group
    ]
    return sorted(named, key=lambda pair: -pair[1])


def _type_of(device: str) -> str:
    return device.partition(":")[0]
