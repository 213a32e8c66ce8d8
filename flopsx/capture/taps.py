"""Keeps every op tapped, and reports what the taps could not count or time."""

from collections.abc import Mapping
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.hidden_work import hidden_work
from flopsx.capture.formulas import adopt_torch_formulas, tap_new_ops
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.windows.snapshots import WindowCursor, on_grid
from flopsx.result.caveat import Kind

# The ratio of a hook's whole cost to the part that can be timed. The rest is the dispatch into the
# hook, and the program's cache misses after it. `python -m benchmarks` prints how close this comes.
_COST_OF_A_HOOK = 2.5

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
_FORGOTTEN = Kind(
    "forgotten nodes",
    "Backward nodes whose forward was not observed, or ran too long ago to be remembered, are "
    "counted outside any module: {count:,}.",
)
_OUT_OF_SCOPES = Kind(
    "out of scopes",
    "There were over 16 million calling contexts. Later ones count as their callers.",
)
_LATE_OPS = Kind(
    "late ops",
    "Some ops, such as {subject}, were defined after the last step or module call began. If any of "
    "them ran, only the ops inside it are counted.",
)
_FAULT = Kind("device fault", "Device timing was turned off after a device error: {subject}")


class Taps(Probe):
    """The taps stay in the dispatcher after a stop, and do nothing, until `flopsx.uninstall()`."""

    def start(self) -> None:
        tap_new_ops()

    def on_observing(self) -> None:
        adopt_torch_formulas()

    def on_step(self, index: int, was_observed: bool) -> None:
        if self.context.recording.end_step():  # there are new ops, or the device has failed
            tap_new_ops()
            self._check_device()
        elif was_observed:
            adopt_torch_formulas()

    def before_stop(self) -> None:
        if native.has_untapped_ops() and (late := sorted(set(native.install_taps()))):
            self.problems.add(_LATE_OPS(late[-1], len(late)))
        native.flush()
        self._check_device()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        return {"overhead_seconds": on_grid(self.context.recording.own_seconds() * _COST_OF_A_HOOK)}

    def contribute(self, draft: Draft) -> None:
        recording = self.context.recording
        self._check_device()
        draft.fields["overhead_seconds"] = draft.totals["overhead_seconds"]
        if not draft.rows.timed:
            draft.caveats.append(_META())
        draft.add_counted(
            (_CAPTURED, recording.captured_ops()),
            (_FAKE, recording.fake_ops()),
            (_UNKNOWN_MASKS, recording.unknown_masks()),
            (_FORGOTTEN, recording.forgotten_nodes()),
        )
        if recording.out_of_scopes():
            draft.caveats.append(_OUT_OF_SCOPES())
        draft.caveats += hidden_work(draft.rows, self.context.sites, draft.tree)

    def _check_device(self) -> None:
        if fault := self.context.recording.device_fault().decode(errors="replace").strip():
            self.problems.warn_once(_FAULT(fault.splitlines()[0]))
