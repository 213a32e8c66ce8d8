"""Remembers what is captured into a device graph, and counts it at each replay."""

import weakref
from collections import Counter
from typing import Any

import torch

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.result.caveat import Kind

GRAPHS = (("torch.cuda.graphs", "CUDAGraph"), ("torch.accelerator.graphs", "Graph"))
_REPLAY = "graph::replay"
_UNSEEN = Kind(
    "graph replays",
    "Graphs that were captured before the profile were replayed. The ops and modules inside them "
    "cannot be seen, so their counts are missing. To have them, start the profile first.",
)
_WHOLE = Kind(
    "replays timed whole",
    "The ops inside a replayed graph are counted, but all their time is charged to {subject}. "
    'Use timing="kernels" to time each op.',
)
_COMPILED = Kind(
    "replays timed whole",
    "Compiled graphs that were captured before the profile are counted by module, but their time "
    'is charged to {subject}. To time each op, start a profile with timing="kernels" before '
    "their first call.",
)
_SILENT = Kind(
    "silent graphs",
    "No kernel record came from a replayed graph, so replays have no time. CUPTI silences a graph "
    'that was captured under an earlier profile: capture it again, or use timing="events".',
)


class GraphReplays(Probe):
    def __init__(self, context: Context) -> None:
        methods = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
        super().__init__(
            context, [Patch(*kind, *each) for kind in GRAPHS for each in methods.items()]
        )
        self._graphs: weakref.WeakKeyDictionary[object, native.CapturedGraph] = (
            weakref.WeakKeyDictionary()
        )
        # For the id() of each graph under capture: its region, if its step is a skipped one.
        self._open: dict[int, int | None] = {}
        self._replays: Counter[Kind] = Counter()

    def start(self) -> None:
        # Some ROCm releases ignore the thread's stream capture mode when an event is queried.
        native.distrust_capture_modes(torch.version.hip is not None)
        super().start()

    def stop(self) -> None:
        super().stop()
        while self._open:
            self._open.popitem()
            native.hold_reads(False)
        for captured in list(self._graphs.values()):
            captured.end()

    def contribute(self, draft: Draft) -> None:
        has_records, gave_way, *_, from_graphs = native.source_status(self.context.recording)
        if has_records and not (gave_way or from_graphs or draft.is_window) and self._replays:
            draft.caveats.append(_SILENT())
        for kind in (_UNSEEN, _COMPILED) if has_records else (_UNSEEN, _COMPILED, _WHOLE):
            if self._replays[kind]:
                draft.caveats.append(kind(_REPLAY, self._replays[kind]))

    @only_callees_compiled
    def _begin(self, begin: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._graphs.pop(graph, None)
        self._close(graph)
        # Graphs are captured during warm-up, so follow them even in skipped steps.
        self._open[id(graph)] = self.context.observe_skipped_step()
        native.hold_reads(True)
        try:
            result = begin(graph, *args, **kwargs)
        except BaseException:
            self._close(graph)
            raise
        expect_accelerator(self.context.recording)
        if captured := native.begin_capture(self.context.options.uses_kernel_records):
            self._graphs[graph] = captured
        return result

    @only_callees_compiled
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
            if region := self._open.pop(id(graph)):
                self.context.stop_observing_in(region)

    @only_callees_compiled
    def _replay(self, replay: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        expect_accelerator(self.context.recording)
        captured = self._graphs.get(graph) if graph in self._graphs else None  # `in` takes anything
        if not captured and native.count_generated_replay():
            token = native.enter_opaque(_REPLAY, (0, 0, 0))
            self._replays[_COMPILED] += 1
        elif token := native.enter_replay(_REPLAY, captured):
            self._replays[_WHOLE if captured else _UNSEEN] += 1
        if token:
            self.context.clock.count_call()  # a replay makes a step, as a module call does
        try:
            return replay(graph, *args, **kwargs)
        finally:
            native.leave(token)
