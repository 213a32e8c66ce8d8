"""Times Python's garbage collections."""

import gc
from collections.abc import Mapping
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.windows.snapshots import WindowCursor


class GcProbe(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # It is native, so a collection runs no Python code that a signal or a tracer could enter.
        self._callback = context.clock.log.on_collection

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        clock = self.context.clock
        return {"garbage_seconds": clock.log.garbage_seconds(clock.is_observing)}

    def contribute(self, draft: Draft) -> None:
        if draft.rows.timed:
            draft.fields["garbage_seconds"] = draft.totals["garbage_seconds"]
