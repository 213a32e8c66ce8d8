"""Keeps the events that a profile needs, in compact columns."""

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flopsx.traces.reading.document import Arguments, Event
from flopsx.traces.reading.labels import (
    CHECKPOINT_SUFFIX,
    MODULE_PREFIX,
    Inputs,
    Label,
    Role,
    label_of,
)
from flopsx.traces.reading.messages import CollectiveInfo, message_in

_OP, _RANGE, _PYTHON, _RUNTIME, _KERNEL, _COPY, _FILL, _FLOW = range(8)
_SPELLINGS = {
    _OP: "cpu_op Operator operator",
    _RANGE: "user_annotation",
    _PYTHON: "python_function",
    _RUNTIME: "cuda_runtime cuda_driver Runtime runtime xpu_runtime xpu_driver privateuse1_runtime",
    _KERNEL: "kernel Kernel",
    _COPY: "gpu_memcpy Memcpy memcpy",
    _FILL: "gpu_memset Memset memset",
    _FLOW: "fwdbwd forward_backward",
}
_CATEGORIES: dict[str | None, int] = {
    name: kind for kind, names in _SPELLINGS.items() for name in names.split()
}
_NAMES = {_COPY: "memcpy", _FILL: "memset"}
# These calls of the runtime start no work, and are most of all its calls.
_QUERY = re.compile(r"Query|Get|Attribute|Peek|Occupancy|Capturing|EventRecord|WaitEvent")
_LAUNCH = re.compile(r"Launch(?!Host)")
# The other Python calls are torch's own, or built in, and their time is their caller's.
_MAY_NAME_A_LINE = re.compile(
    r"(?!torch/|<)|torch/(optim|utils/data)/|<built-in method (item|tolist|numpy|cpu|run_backward) "
).match
_UNSIGNED = 1 << 63
_NO_ARGUMENTS = Arguments()
_UNDESCRIBED = CollectiveInfo()


class Kernel(NamedTuple):
    """What equal kernels, copies or fills share."""

    symbol: str
    is_copy_or_fill: bool
    message: CollectiveInfo


@dataclass
class Events:
    """Times are nanoseconds from `origin`, which is in the microseconds of the trace's clock.

    `host` has six numbers for each event: its start, end, thread and label, and then an op's
    sequence number and forward thread, or a launch's correlation and whether it names a kernel.
    `work` has five for each kernel, copy and fill: its start, end, device, kernel and correlation.
    `flows` has the thread and time of both ends of each arrow from a forward op to its node.
    `python` has the start, end and thread of Python calls, and the number of the function's name.
    """

    origin: float | None = None
    host: "array[int]" = field(default_factory=lambda: array("q"))
    work: "array[int]" = field(default_factory=lambda: array("q"))
    flows: "array[int]" = field(default_factory=lambda: array("q"))
    python: "array[int]" = field(default_factory=lambda: array("q"))
    python_names: dict[str, int] = field(default_factory=dict)
    labels: list[Label] = field(default_factory=lambda: [Label(Role.LAUNCH, "")])
    kernels: list[Kernel] = field(default_factory=list)
    devices: dict[Any, int] = field(default_factory=dict)
    thread_count: int = 0
    has_stacks: bool = False
    has_sequence_numbers: bool = False
    device_type: str = "cuda"


class Collector:
    def __init__(self) -> None:
        self.events = Events()
        self._labels: dict[Any, int] = {}
        self._kernels: dict[Any, int] = {}
        self._threads: dict[tuple[Any, Any], int] = {}
        self._runtime_calls: dict[str, int] = {}
        self._open_flows: dict[Any, tuple[str | None, int, int]] = {}

    def add(self, decoded: Iterable[Event]) -> None:
        """This loop meets every event of a trace, so its usual cases make no further calls."""
        events, labels, threads = self.events, self._labels, self._threads
        add_host, category_of, origin = events.host.extend, _CATEGORIES.get, events.origin
        runtime_calls = self._runtime_calls
        for event in decoded:
            if (category := category_of(event.cat)) is None:
                continue
            name, time = event.name or "", event.ts
            if category == _PYTHON:
                events.has_stacks = True
                is_call = not (name.startswith(MODULE_PREFIX) or name.endswith(CHECKPOINT_SUFFIX))
                if is_call and not _MAY_NAME_A_LINE(name):
                    continue
            elif category == _RUNTIME:
                if name not in runtime_calls:
                    self._learn_runtime_call(name, str(event.cat))
                if runtime_calls[name] < 0:
                    continue
            if time is None or (event.ph != "X" and category != _FLOW):
                continue
            if origin is None:
                origin = events.origin = time
            start = round((time - origin) * 1000)
            end = start + max(0, round((event.dur or 0) * 1000))
            arguments = event.args or _NO_ARGUMENTS
            if _KERNEL <= category <= _FILL:
                self._add_work(event, category, start, end, arguments)
                continue
            if (thread := threads.get((event.pid, event.tid))) is None:
                thread = self._new_thread(event)
            if category == _RUNTIME:
                add_host((start, end, thread, 0, arguments.correlation, runtime_calls[name]))
            elif category == _PYTHON and is_call:
                # The name of a built-in method has its object's address.
                name = name.partition("object at 0x")[0]
                number = events.python_names.setdefault(name, len(events.python_names))
                events.python.extend((start, end, thread, number))
            elif category == _FLOW:
                self._add_flow(event, thread, start)
            else:
                forward_thread = arguments.forward_thread
                key: Any = name, category, forward_thread > 0
                if arguments.sizes:
                    inputs = arguments.sizes, arguments.types, arguments.values, arguments.strides
                    key = *key, *map(bytes, inputs)
                if arguments.collective:
                    key = *key, message_in(arguments)
                if (label := labels.get(key)) is None:
                    label = labels[key] = self._new_label(key, arguments)
                # Some releases write -1 as an unsigned number.
                sequence = arguments.sequence if arguments.sequence < _UNSIGNED else -1
                add_host((start, end, thread, label, sequence, forward_thread % _UNSIGNED))

    def _learn_runtime_call(self, name: str, category: str) -> None:
        """Notes 1 for the launch of a kernel, 0 for what may start work, and -1 for a query."""
        if category.startswith("xpu"):
            self.events.device_type = "xpu"
        self._runtime_calls[name] = 1 if _LAUNCH.search(name) else -1 if _QUERY.search(name) else 0

    def _new_thread(self, event: Event) -> int:
        # Some traces write the same id as a number in one place and as text in another.
        spelled = str(event.pid), str(event.tid)
        if spelled not in self._threads:
            self._threads[spelled] = self.events.thread_count
            self.events.thread_count += 1
        return self._threads.setdefault((event.pid, event.tid), self._threads[spelled])

    def _new_label(self, key: tuple[Any, ...], arguments: Arguments) -> int:
        name, category, is_node, *more = key
        if category == _PYTHON:
            is_module = name.startswith(MODULE_PREFIX)
            role = Role.MODULE if is_module else Role.CHECKPOINT
            label = Label(role, name.removeprefix(MODULE_PREFIX))
        else:
            self.events.has_sequence_numbers |= is_node
            is_old = arguments.iteration is not None and arguments.sequence < 0
            label = label_of(name, category == _RANGE or is_old, is_node)
            label.inputs = Inputs(*more[:4]) if arguments.sizes else None
            label.message = more[-1] if arguments.collective else None
        self.events.labels.append(label)
        return len(self.events.labels) - 1

    def _add_work(self, event: Event, kind: int, start: int, end: int, given: Arguments) -> None:
        events = self.events
        message = message_in(given) if given.collective else _UNDESCRIBED
        key = _NAMES.get(kind, event.name or ""), kind != _KERNEL, message
        if (kernel := self._kernels.get(key)) is None:
            kernel = self._kernels[key] = len(events.kernels)
            events.kernels.append(Kernel(*key))
        device = events.devices.setdefault(event.pid, len(events.devices))
        events.work.extend((start, end, device, kernel, given.correlation))

    def _add_flow(self, event: Event, thread: int, time: int) -> None:
        other = self._open_flows.pop(event.id, None)
        if other is None:
            self._open_flows[event.id] = event.ph, thread, time
        elif {other[0], event.ph} == {"s", "f"}:
            ends = (thread, time), other[1:]
            self.events.flows.extend(ends[0] + ends[1] if event.ph == "s" else ends[1] + ends[0])
