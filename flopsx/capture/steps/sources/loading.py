"""Times the waits for a DataLoader."""

import threading
from typing import Any

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch

_MODULE = "torch.utils.data.dataloader"


class Loading(Probe):
    def __init__(self, context: Context) -> None:
        patches = [
            Patch(_MODULE, "DataLoader", "__iter__", self._timed),  # it starts the workers
            Patch(_MODULE, "_BaseDataLoaderIter", "__next__", self._timed),
        ]
        super().__init__(context, patches)
        self._waiting: set[int] = set()  # threads: a data set may read from a loader of its own

    @only_callees_compiled
    def _timed(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in self._waiting:
            return method(*args, **kwargs)
        started = self.context.run.now()
        native.interrupt_update()
        try:
            self._waiting.add(threading.get_ident())
            return method(*args, **kwargs)
        finally:
            self._end(started)

    @never_compiled
    def _end(self, started: float) -> None:
        self._waiting.discard(threading.get_ident())
        if self.context.is_stepping():  # a thread that prefetches delays no step
            self.context.run.add_loading(max(0.0, self.context.run.now() - started))
