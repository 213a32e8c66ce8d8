"""Keeps every op tapped, and reports what the taps could not count or time."""

import re
from collections.abc import Mapping
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.environment import tf32_settings
from flopsx.capture.assemble.hidden_work import hidden_work
from flopsx.capture.formulas import adopt_torch_formulas, tap_new_ops
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe, is_sampled_step
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.result.caveat import HIDDEN_WORK, Kind

_META = Kind("meta device", "The work ran on the meta device, so times are not applicable.")
_DRY_RUN = Kind(
    "dry run", "Ops on the meta device, which only work out shapes, are not counted: {count:,}."
)
_CAPTURED = Kind(
    HIDDEN_WORK, "Ops that were only captured into a graph are not counted: {count:,}."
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
_LATE_WORK = Kind(HIDDEN_WORK, _LATE_OPS.sentence)
# torch defines ops in these namespaces as it imports parts of itself. On a real device their work
# is done by other ops, which are counted.
_LAZY_IN_TORCH = re.compile(
    r"(_?inductor\w*|onnx\w*|torch_nn|torch_attn|_dtensor|export|flex_lib|fsdp|streams|symm_mem)::"
)
_FAULT = Kind("device fault", "Device timing was turned off after a device error: {subject}")


class Taps(Probe):
    """The taps stay in the dispatcher after a stop, and do nothing, until `flopsx.uninstall()`."""

    _tf32: tuple[bool, bool] | None = None  # the settings at the end of the last observed work
    _observed_steps = 0  # since the last start
    _late_ops: frozenset[str] = frozenset()

    def start(self) -> None:
        self._observed_steps = 0
        tap_new_ops()

    def on_observing(self) -> None:
        adopt_torch_formulas()

    def on_step(self, index: int, was_observed: bool) -> None:
        if was_observed:
            if is_sampled_step(self._observed_steps):
                self._tf32 = tf32_settings()  # asking torch is slow
            self._observed_steps += 1
        if self.context.recording.end_step():  # there are new ops, or the device has failed
            tap_new_ops()
            self._check_device()
        elif was_observed:
            adopt_torch_formulas()

    def before_stop(self) -> None:
        if self.context.is_observing and not self._observed_steps:
            self._tf32 = tf32_settings()
        if native.has_untapped_ops():
            self._late_ops |= set(native.install_taps())
        native.flush()
        self._check_device()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        return {"tf32": self._tf32}

    def contribute(self, draft: Draft) -> None:
        recording = self.context.recording
        self._check_device()
        if not draft.rows.timed:
            draft.caveats.append(_META())
        draft.add_counted(
            (_DRY_RUN, sum(draft.dry_run.columns["calls"]) if draft.dry_run else 0),
            (_CAPTURED, recording.captured_ops()),
            (_FAKE, recording.fake_ops()),
            (_UNKNOWN_MASKS, recording.unknown_masks()),
            (_FORGOTTEN, recording.forgotten_nodes()),
        )
        if late := self._late_ops:
            risky = [name for name in late if not (draft.rows.timed and _LAZY_IN_TORCH.match(name))]
            kind = _LATE_WORK if risky else _LATE_OPS
            draft.caveats.append(kind(max(risky or late), len(late)))
        if recording.out_of_scopes():
            draft.caveats.append(_OUT_OF_SCOPES())
        draft.caveats += hidden_work(draft.rows, draft.dry_run)

    def _check_device(self) -> None:
        if fault := self.context.recording.device_fault().decode(errors="replace").strip():
            self.problems.warn_once(_FAULT(fault.splitlines()[0]))
