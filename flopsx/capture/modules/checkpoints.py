"""Notes where a non-reentrant checkpoint is made.

Its recomputation would otherwise seem to be part of whichever node set it off.
"""

import weakref
from typing import Any

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch


class Checkpoints(Probe):
    def patches(self) -> list[Patch]:
        return [Patch("torch.utils.checkpoint", "_CheckpointFrame", "__init__", self._made)]

    @passes_through
    def _made(self, initialize: Method, frame: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(frame, *args, **kwargs)
        scope = self._recording.current_scope()
        recompute = getattr(frame, "recompute_fn", None)
        if scope is None or recompute is None:
            return
        held = weakref.ref(self._recording)  # the graph may outlive the profile

        @passes_through
        def recompute_in_scope(*inputs: Any) -> Any:
            recording = held()
            token = recording.enter_recompute(scope) if recording else 0
            try:
                return recompute(*inputs)
            finally:
                native.leave(token)

        frame.recompute_fn = recompute_in_scope
