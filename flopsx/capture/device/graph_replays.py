"""Remembers what is captured into a device graph, and counts it at each replay."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch
from flopsx.result.caveat import Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import CapturedGraph, Recording

_GRAPHS = (("torch.cuda.graphs", "CUDAGraph"), ("torch.accelerator.graphs", "Graph"))
_REPLAY = "graph::replay"
_UNSEEN = Kind(
    "graph replays",
    "Graphs that were captured before the profile were replayed. The ops and modules inside them "
    "cannot be seen, so their counts are missing. To have them, start the profile first.",
)
_WHOLE = Kind(
    "replays timed whole",
    "The ops inside a replayed graph are counted, but its time is that of {subject} as a whole. "
    'timing="kernels" times each.',
)
_COMPILED = Kind(
    "replays timed whole",
    "Compiled graphs that were captured before the profile are counted by module, but their time "
    'is that of {subject} as a whole. To time each, start a profile with timing="kernels" before '
    "their first call.",
)


class Observer(Protocol):
    def observe_anyway(self) -> bool: ...
    def follow_clock(self) -> None: ...
    def count_call(self) -> None: ...


class GraphReplays(Probe):
    def __init__(self, recording: "Recording", observer: Observer, follows_nodes: bool) -> None:
        super().__init__(recording)
        self._observer = weakref.ref(observer)
        self._follows_nodes = follows_nodes
        self._graphs: weakref.WeakKeyDictionary[object, CapturedGraph] = weakref.WeakKeyDictionary()
        self._open: dict[int, bool] = {}  # by id(): whether observing was turned on for it
        self._known_replays = self._unknown_replays = self._compiled_replays = 0

    def patches(self) -> list[Patch]:
        methods = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
        return [Patch(*kind, name, around) for kind in _GRAPHS for name, around in methods.items()]

    def start(self) -> None:
        # Some releases of ROCm ignore the mode of a thread that reads an event.
        native.distrust_capture_modes(torch.version.hip is not None)
        super().start()

    def stop(self) -> None:
        super().stop()
        while self._open:
            self._open.popitem()
            native.hold_reads(False)
        for captured in list(self._graphs.values()):
            captured.end()

    def caveats(self) -> Iterator[Caveat]:
        if self._unknown_replays:
            yield _UNSEEN(_REPLAY, self._unknown_replays)
        if self._compiled_replays:
            yield _COMPILED(_REPLAY, self._compiled_replays)
        if self._known_replays and not native.source_status(self._recording)[0]:
            yield _WHOLE(_REPLAY, self._known_replays)
        yield from super().caveats()

    @passes_through
    def _begin(self, begin: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._graphs.pop(graph, None)
        self._close(graph)
        # Graphs are captured during warm-up, which is the very thing that is skipped.
        observer = self._observer()
        self._open[id(graph)] = observer is not None and observer.observe_anyway()
        native.hold_reads(True)
        try:
            result = begin(graph, *args, **kwargs)
        except BaseException:
            self._close(graph)
            raise
        expect_accelerator(self._recording)
        if captured := native.begin_capture(self._follows_nodes):
            self._graphs[graph] = captured
        return result

    @passes_through
    def _end(self, end: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        if captured := self._graphs.get(graph):
            captured.end()
        try:
            return end(graph, *args, **kwargs)
        finally:
            self._close(graph)

    def _close(self, graph: object) -> None:
        if id(graph) in self._open:
            native.hold_reads(False)
            if self._open.pop(id(graph)) and (observer := self._observer()):
                observer.follow_clock()

    @passes_through
    def _replay(self, replay: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        expect_accelerator(self._recording)
        captured = self._graphs.get(graph) if graph in self._graphs else None  # `in` takes anything
        if not captured and native.count_generated_replay():
            token = native.enter_opaque(_REPLAY, (0, 0, 0))
            self._compiled_replays += 1
        elif (token := native.enter_replay(_REPLAY, captured)) and captured:
            self._known_replays += 1
        elif token:
            self._unknown_replays += 1
        if token and (observer := self._observer()):
            observer.count_call()
        try:
            return replay(graph, *args, **kwargs)
        finally:
            native.leave(token)
