"""Plays a recorded run on the simulated device, as calls of modules and of custom ops."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

import flopsx
from benchmarks.replay.recorded import Call, Recorded, Work
from flopsx.capture.native import native

_libraries = itertools.count()


class _Module(nn.Module):
    def forward(self, play: Callable[[Call], None], calls: Iterable[Call]) -> None:
        for call in calls:
            play(call)


class Player:
    """`places` and `names` map the live profile's modules and ops back to those of the trace."""

    def __init__(self, sim: Any, recorded: Recorded, times_graphs: bool) -> None:
        """With `times_graphs`, a graph's launch is timed as a whole, as events do in a live run."""
        self._sim, self._recorded, self._times_graphs = sim, recorded, times_graphs
        self._streams: dict[Any, int] = defaultdict(sim.new_stream)
        self._input = torch.empty(1, device=sim.device())
        self._origin = 0.0
        self._modules = {call.place: _Module() for call in recorded.calls}
        self.model = nn.ModuleList(self._modules.values())
        self.places = {str(number): place for number, place in enumerate(self._modules)}
        self.names: dict[str, str] = {}
        self._ops = {}
        self._library = library = torch.library.Library(f"replay{next(_libraries)}", "DEF")
        for number, row in enumerate({call.row: None for call in recorded.calls if call.row}):
            library.define(f"op{number}(Tensor x) -> ()")
            library.impl(f"op{number}", lambda _: self._run(), "CompositeExplicitAutograd")
            flopsx.register_formula(name := f"{library.ns}::op{number}", lambda _: 0)
            self._ops[row] = getattr(getattr(torch.ops, library.ns), f"op{number}").default
            self.names[name] = row.label.name

    def begin(self) -> None:
        """Lets the device finish, and gives it the backlog."""
        self._sim.idle(1)
        self._origin = self._sim.host_takes(0)
        for work in self._recorded.backlog:
            self._launch(work, by_driver=True)
        # A delay of the first kernel is a backlog that the trace does not have.
        self._hold(self._recorded.calls[0])

    def play(self) -> None:
        for place, calls in itertools.groupby(self._recorded.calls, lambda call: call.place):
            self._modules[place](self._play, calls)

    def _play(self, call: Call) -> None:
        self._call = call
        self._reach(call.start)
        if not call.work[0].is_collective:
            self._sim.use_stream(self._streams[call.work[0].stream])
        self._hold(call)
        if call.row:
            return self._ops[call.row](self._input)
        is_whole = self._times_graphs and len(call.work) > 1
        with flopsx.region("graph", macs=1) if is_whole else contextlib.nullcontext():
            return self._run()

    def _hold(self, call: Call) -> None:
        """A wait is one that flopsx sees, as it does torch's. Any other delay is unseen work."""
        if call.held_until is not None:
            token = native.enter_stream_wait() if call.has_wait else 0
            self._sim.hold(self._streams[call.work[0].stream], self._origin + call.held_until)
            native.leave(token)

    def _run(self) -> None:
        for work in self._call.work:
            self._reach(work.launched)
            self._launch(work, by_driver=self._call.row is None)
        self._reach(self._call.end)

    def _launch(self, work: Work, by_driver: bool) -> None:
        times = self._origin + work.start, self._origin + work.end
        self._sim.launch_at(self._streams[work.stream], *times, work.symbol, by_driver)

    def _reach(self, time: float) -> None:
        self._sim.host_takes(max(0.0, self._origin + time - self._sim.host_takes(0)))
