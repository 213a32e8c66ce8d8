"""The extension's ledger of allocations: its interface, and what it hands over."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from flopsx.capture.native import native

# The moments that it remembers. Its kinds of memory are numbered as in `KINDS`.
STEPS, EXCLUDED, REFUSAL = range(3)


class Follower(Protocol):
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def hold(self, kind: int, tensors: list[tuple[int, Tensor]]) -> list[tuple[int, int]]: ...
    def turnover(self) -> tuple[int, int]: ...
    def drop_unheld(self) -> None: ...
    def count_for(self, moment: int | None) -> None: ...
    def end_step(self, index: int) -> None: ...
    def summary(self) -> tuple[Any, Any, Any, bool]: ...


class _Interface(Protocol):
    Follower: Callable[[], Follower]

    def listen_on_this_thread(self) -> None: ...
    def leave_slot(self) -> None: ...
    def is_in_any_slot(self) -> bool: ...


interface: _Interface = vars(native)["memory"]


class Mark(NamedTuple):
    time: int  # 0 if there was no such moment
    bytes: int
    reserved: int
    scope: int
    phase: int
    is_placed: bool


class Trend(NamedTuple):
    """Of what was alive at the `ends` of observed steps, which lie `steps` apart in all."""

    steps: int
    ends: int
    highs: int
    falls: int
    bytes: int


class Device(NamedTuple):
    name: str
    has_spoken: bool  # its allocator
    refused: int
    marks: Sequence[Mark]
    trend: Trend
    optimizer_peak: int


class Owner(NamedTuple):
    """A holder, or else a scope."""

    device: str
    holder: int | None
    scope: int
    held: Sequence[Sequence[int]]  # by moment and kind
    growth: int


class Samples(NamedTuple):
    """Each has a place for every owner that there was by then."""

    kept: Sequence[Sequence[int]]
    largest: Sequence[int]


class Summary(NamedTuple):
    devices: Sequence[Device]
    owners: Sequence[Owner]
    samples: Sequence[Samples]  # of activations, gradients and optimizer state
    has_gaps: bool


def summary_of(follower: Follower) -> Summary:
    devices, owners, samples, has_gaps = follower.summary()
    return Summary(
        [
            Device(name, spoke, refused, list(map(Mark._make, marks)), Trend(*trend), stepping)
            for name, spoke, refused, marks, trend, stepping in devices
        ],
        list(map(Owner._make, owners)),
        list(map(Samples._make, samples)),
        has_gaps,
    )
