"""Times Python's garbage collections."""

import gc
from typing import TYPE_CHECKING

from flopsx.capture.probe.base import Probe

if TYPE_CHECKING:
    from flopsx.capture._native import Recording, StepLog


class GcProbe(Probe):
    def __init__(self, recording: "Recording", log: "StepLog") -> None:
        super().__init__(recording)
        # It is native, so a collection runs no Python code that a signal or a tracer could enter.
        self._callback = log.on_collection

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
