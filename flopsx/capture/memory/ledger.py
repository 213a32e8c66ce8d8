"""The records that the extension's ledger of allocations returns."""

from collections.abc import Sequence
from typing import NamedTuple

from flopsx.capture.native import native

# The ledger keeps three snapshots: at the peak in steps, at the peak in excluded periods, and at
# the last failed allocation. It numbers the kinds of memory as `KINDS` does.
STEP_PEAK, EXCLUDED_PEAK, FAILED_ALLOCATION = range(3)


class MemorySnapshot(NamedTuple):
    time: int  # 0 if this snapshot was never taken
    bytes: int
    reserved: int
    scope: int
    phase: int
    is_placed: bool
    is_skipped: bool  # in a step that was not observed, where `scope` is a module's site instead


class Trend(NamedTuple):
    """How live memory changed over the `ends` of observed steps, which span `steps` steps."""

    steps: int
    ends: int
    highs: int
    falls: int
    bytes: int


class Device(NamedTuple):
    name: str
    has_reported: bool  # whether its allocator has reported any allocation
    failed_request_bytes: int
    snapshots: Sequence[MemorySnapshot]
    trend: Trend
    optimizer_peak: int


class Owner(NamedTuple):
    """A parameter or buffer (`holder`) that owns memory, or else the scope that allocated it."""

    device: str
    holder: int | None
    scope: int
    held: Sequence[Sequence[int]]  # by snapshot and kind
    growth: int
    is_skipped: bool  # as in a snapshot


class Samples(NamedTuple):
    """Sampled sizes. Each sample has an item for every owner that existed at the time."""

    kept: Sequence[Sequence[int]]
    largest: Sequence[int]


class Summary(NamedTuple):
    devices: Sequence[Device]
    owners: Sequence[Owner]
    samples: Sequence[Samples]  # of activations, gradients and optimizer state
    has_gaps: bool


def summary_of(follower: native.memory.Follower) -> Summary:
    devices, owners, samples, has_gaps = follower.summary()
    return Summary(
        [
            Device(
                name,
                has_reported,
                failed_bytes,
                list(map(MemorySnapshot._make, snapshots)),
                Trend(*trend),
                optimizer_peak,
            )
            for name, has_reported, failed_bytes, snapshots, trend, optimizer_peak in devices
        ],
        list(map(Owner._make, owners)),
        list(map(Samples._make, samples)),
        has_gaps,
    )
