"""Says what a recording could not measure, beyond what its probes have to say."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flopsx.capture.modules.sites import Sites
from flopsx.capture.modules.tree import Tree
from flopsx.capture.steps.clock import StepClock
from flopsx.result.caveat import HIDDEN_WORK, Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_NO_STEPS = Kind(
    "no steps", "No step was observed: skip is {subject}, and step() was called {count} times."
)
_META = Kind("meta device", "The work ran on the meta device, so times are not applicable.")
_CAPTURED = Kind(
    "captured ops", "Ops that were only captured into a graph are not counted: {count:,}."
)
_FAKE = Kind(
    "fake ops", "Ops on fake tensors, which only work out shapes, are not counted: {count:,}."
)
_UNKNOWN_MASKS = Kind(
    "unknown mask",
    "Attention calls whose mask is a tensor, or that ran unfused, count as dense, and what their "
    "masks remove is not known: {count:,}.",
)
_HIDDEN_KERNELS = Kind(
    HIDDEN_WORK,
    "TorchScript runs {subject} past the dispatcher, so that work is missing from the counts.",
)
_FORGOTTEN = Kind(
    "forgotten nodes",
    "Backward nodes whose forward ran too long ago to be remembered are counted outside any "
    "module: {count:,}.",
)
_OUT_OF_SCOPES = Kind(
    "out of scopes",
    "There were over 16 million calling contexts. Later ones count as their callers.",
)
_SHARDED = Kind(
    "unchecked gradients", "Parameters that FSDP shards are not checked for missing gradients."
)
_UNROUTED = Kind(
    "unrouted experts",
    "{subject} does not say how many experts a token uses, so all count as active.",
)
_REMOVED = Kind(
    "removed modules",
    "Modules that were taken out of their model, such as {subject}, keep their costs, but their "
    "parameters are not counted: {count:,}.",
)
_FROZEN = Kind(
    "frozen weights",
    "A frozen TorchScript module holds its weights as constants, which are not counted as "
    "parameters.",
)
_EXCLUDED = Kind(
    "set aside", "The region {subject!r} is part of no step: no other figure includes its work."
)
_FAULT = Kind("device fault", "Device timing was turned off after a device error: {subject}")


def device_fault(recording: "Recording") -> Caveat | None:
    fault = recording.device_fault().decode(errors="replace").strip()
    return _FAULT(fault.splitlines()[0]) if fault else None


def caveats_of(
    recording: "Recording", sites: Sites, tree: Tree, clock: StepClock, timed: bool
) -> Iterator[Caveat]:
    if clock.totals()[0] == 0:
        yield _NO_STEPS(str(clock.skip), clock.index)
    if not timed:
        yield _META()
    yield from (
        _EXCLUDED(each.name) for each in sites.regions.values() if each.name and not each.counts
    )
    for kind, count in (
        (_CAPTURED, recording.captured_ops()),
        (_FAKE, recording.fake_ops()),
        (_UNKNOWN_MASKS, recording.unknown_masks()),
        (_FORGOTTEN, recording.forgotten_nodes()),
    ):
        if count:
            yield kind(count=count)
    if recording.out_of_scopes():
        yield _OUT_OF_SCOPES()
    if sites.has_sharded:
        yield _SHARDED()
    if sites.has_frozen:
        yield _FROZEN()
    if sites.hidden_kernels:
        yield _HIDDEN_KERNELS(", ".join(sorted(sites.hidden_kernels)), len(sites.hidden_kernels))
    if removed := tree.removed_with_weights():
        yield _REMOVED(removed[0].name, len(removed))
    unrouted = {
        site.type
        for site in sites.modules.values()
        if "experts" in site.children and site.active_share is None
    }
    yield from map(_UNROUTED, sorted(unrouted))
