"""The memory peak, the modules that held the memory, and any growth or failed allocation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.units import describe_bytes

# The keys of `by_kind`, and their names in reports.
KINDS = {
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "temporaries": "temporaries",
    "before": "allocated before profiling",
}


@dataclass(frozen=True, slots=True)
class NodeMemory:
    """The memory of a module and its children. Each figure is the largest over the steps.

    `activation_bytes` were allocated by the module's forward and still alive when backward began.
    `gradient_bytes` and `optimizer_bytes` were held for its parameters. `at_peak_bytes` is all that
    the module held at the profile's peak.
    """

    activation_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    at_peak_bytes: int


class Growth(NamedTuple):
    """The memory still allocated at the end of a step grew by `bytes` over `steps` steps.

    `module` allocated `module_bytes` of that. In its name, a * stands for the numbers of blocks.
    """

    bytes: int
    steps: int
    module: str | None
    module_bytes: int


@dataclass(frozen=True, slots=True)
class OutOfMemory:
    """The last allocation that failed. `by_kind` and `holders` describe the memory held then.

    `holders` are the few modules that held the most, not counting their children, with numbered
    blocks added together. `phase` is None if no allocator reported the failure.
    """

    device: str | None
    requested_bytes: int | None
    module: str | None
    phase: str | None
    by_kind: dict[str, int] = field(hash=False)
    holders: tuple[tuple[str | None, int], ...]
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class Memory:
    """The peak memory of the main device, weights included. `by_kind` adds up to the peak.

    `peak_module` made the allocation that reached the peak, and is None outside any module.
    `reserved_bytes` is the most that a caching allocator had taken from the device. In a merged
    profile, `rank` had the highest peak. `optimizer_peak_bytes` is the most that was held during
    an optimizer's step, which activation checkpointing cannot lower.
    """

    peak_bytes: int
    peak_module: str | None
    peak_phase: str | None
    by_kind: dict[str, int] = field(hash=False)
    device: str
    reserved_bytes: int | None = None
    growth: Growth | None = None
    out_of_memory: OutOfMemory | None = None
    rank: int | None = None
    optimizer_peak_bytes: int | None = None


def describe_kinds(by_kind: Mapping[str, int]) -> str:
    """Lists the kinds with the largest first, such as "2 GB activations, 1 GB parameters"."""
    held = sorted((kind for kind in KINDS if by_kind.get(kind)), key=lambda kind: -by_kind[kind])
    return ", ".join(f"{describe_bytes(by_kind[kind])} {KINDS[kind]}" for kind in held)
