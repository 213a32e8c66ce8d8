"""Lets a graph's replay stand for the model calls and updates that were captured into it."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer

from flopsx.capture.device.graph_replays import GRAPHS
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch


class Captured:
    def __init__(self) -> None:
        self.models: dict[Site, None] = {}
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()


class Replays(Probe):
    """The caller adds to `capturing` the calls that are being captured, and so do not run."""

    def __init__(
        self,
        context: Context,
        on_model: Callable[[Site], None],
        on_update: Callable[[Optimizer], None],
    ) -> None:
        methods = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
        super().__init__(
            context, [Patch(*kind, *each) for kind in GRAPHS for each in methods.items()]
        )
        self.capturing: Captured | None = None
        self._on_model, self._on_update = on_model, on_update
        self._graphs: weakref.WeakKeyDictionary[object, Captured] = weakref.WeakKeyDictionary()

    @only_callees_compiled
    def _begin(self, begin: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = begin(graph, *args, **kwargs)
        self.capturing = self._graphs[graph] = Captured()
        return result

    @only_callees_compiled
    def _end(self, end: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.capturing = None
        return end(*args, **kwargs)

    @only_callees_compiled
    def _replay(self, replay: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A model that replays its own graph has been seen to be called.
        if graph not in self._graphs or native.is_in_module():
            return replay(graph, *args, **kwargs)
        captured = self._graphs[graph]
        _tell(self._on_model, captured.models)
        result = replay(graph, *args, **kwargs)
        _tell(self._on_update, captured.optimizers)
        return result


@never_compiled
def _tell(listener: Callable[[Any], None], items: Any) -> None:
    for each in list(items):
        listener(each)
