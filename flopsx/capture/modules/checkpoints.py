"""Records the module in which a non-reentrant activation checkpoint is made.

Its recomputation would otherwise be charged to whichever backward node triggers it.
"""

import weakref
from functools import partial
from typing import Any

from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, followed_by, scoped


class Checkpoints(Probe):
    def __init__(self, context: Context) -> None:
        frame = ("torch.utils.checkpoint", "_CheckpointFrame")
        super().__init__(context, [Patch(*frame, "__init__", followed_by(self._on_frame))])

    def _on_frame(self, frame: Any, /, *_: Any, **__: Any) -> None:
        scope = self.context.recording.current_scope()
        recompute = getattr(frame, "recompute_fn", None)
        if scope is None or recompute is None:
            return
        held = weakref.ref(self.context.recording)  # the graph may outlive the profile

        def enter(*_: Any) -> int:
            return recording.enter_recompute(scope) if (recording := held()) else 0

        frame.recompute_fn = partial(scoped(enter), recompute)
