"""Times the waits for a DataLoader."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from flopsx.capture.compile.uncompiled import never_compiled, passes_through
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_MODULE = "torch.utils.data.dataloader"


class Loading(Probe):
    """`on_wait` is told the seconds of each, on the thread that waited. `now` is the clock."""

    def __init__(
        self, recording: "Recording", on_wait: Callable[[float], None], now: Callable[[], float]
    ) -> None:
        super().__init__(recording)
        self._now = now
        self._on_wait = on_wait
        self._waiting: set[int] = set()  # threads: a data set may read from a loader of its own

    def patches(self) -> list[Patch]:
        return [
            Patch(_MODULE, "DataLoader", "__iter__", self._timed),  # it starts the workers
            Patch(_MODULE, "_BaseDataLoaderIter", "__next__", self._timed),
        ]

    @passes_through
    def _timed(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() in self._waiting:
            return method(*args, **kwargs)
        started = self._now()
        try:
            self._waiting.add(threading.get_ident())
            return method(*args, **kwargs)
        finally:
            self._end(started)

    @never_compiled
    def _end(self, started: float) -> None:
        self._waiting.discard(threading.get_ident())
        self._on_wait(max(0.0, self._now() - started))
