"""Takes from a trace what the host launched and when, and what the GPU then did."""

import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flopsx.storage.source import opened
from flopsx.traces.accounts import Row
from flopsx.traces.counts.counting import Counting
from flopsx.traces.host.nesting import nest
from flopsx.traces.host.sweep import Sweep
from flopsx.traces.intervals import short_name
from flopsx.traces.reading.document import Document, Event
from flopsx.traces.reading.events import Collector
from flopsx.traces.tables import Tables

Place = tuple[str | None, str]  # a module and a phase
_STAND_INS = {"memcpy": "copy", "memset": "fill"}
_IDLE = 0.05  # milliseconds without work, after which a kernel's start shows the latency


class Work(NamedTuple):
    """A kernel, copy or fill. Times are milliseconds from the start of the trace."""

    launched: float
    start: float
    end: float
    stream: Any
    symbol: str
    is_collective: bool


class Call(NamedTuple):
    """An op, or a launch outside any op. `row` is the same for an op's calls with equal shapes.

    `held_until` is set if something besides its stream's recorded work delayed the first kernel.
    With `has_wait`, the host had made a stream wait for an event before the call.
    """

    start: float
    end: float
    place: Place
    row: Row | None
    work: list[Work]
    held_until: float | None = None
    has_wait: bool = False


class Recorded(NamedTuple):
    """`backlog` is the work that was launched before the trace, or whose launch is missing."""

    calls: list[Call]
    backlog: list[Work]
    latency: float


class _StreamCollector(Collector):
    def __init__(self) -> None:
        super().__init__()
        self.streams: list[Any] = []
        self.waits: list[float] = []

    def add(self, decoded: Iterable[Event]) -> None:
        super().add(decoded := list(decoded))
        self.waits += (each.ts or 0.0 for each in decoded if "StreamWaitEvent" in (each.name or ""))

    def _add_work(self, event: Event, *others: Any) -> None:
        super()._add_work(event, *others)
        self.streams.append((event.pid, event.tid))


def read(path: Path) -> Recorded:
    collector = _StreamCollector()
    with opened(path) as source:
        for decoded in Document(source):
            collector.add(decoded)
    events = collector.events
    counting = Counting(events)
    host = Sweep(events, counting).run(nest(events, lambda _: None), lambda _: None)
    tables = Tables(host.ledger, counting, None)
    origin = min((*events.host[0::6], *events.work[0::5]))
    spans, threads = defaultdict(list), {}
    for start, end, thread, label, correlation, _ in sorted(_in_rows(events.host, 6)):
        if label:
            spans[thread, events.labels[label]].append((start, end))
        else:
            threads[correlation] = thread

    def time(nanoseconds: int) -> float:
        return (nanoseconds - origin) / 1e6

    calls: dict[Any, Call] = {}
    backlog = []
    for row, stream in zip(_in_rows(events.work, 5), collector.streams, strict=True):
        start, end, _, number, correlation = row
        symbol = events.kernels[number].symbol
        symbol, is_collective = _STAND_INS.get(symbol, symbol), short_name(symbol)[1]
        launch = host.launches.get(correlation) if correlation >= 0 else None
        launched = time(launch.start) if launch else 0.0
        is_collective |= bool(launch and launch.call)
        work = Work(launched, time(start), time(end), stream, symbol, is_collective)
        if launch is None:
            backlog.append(work)
            continue
        span = launch.start, launch.end
        if launch.row:
            around = spans[threads[correlation], launch.row.label]
            span = around[bisect_right(around, (launch.start, 1 << 62)) - 1]
        account = launch.row.account if launch.row else launch.account
        call = Call(*map(time, span), (tables.name_of(account), account.phase), launch.row, [])
        calls.setdefault((span, launch.row or correlation), call).work.append(work)
    ordered = sorted(calls.values(), key=lambda call: call.start)
    for call in ordered:
        call.work.sort()
    waits = sorted(time(round((each - (events.origin or 0)) * 1e3)) for each in collector.waits)
    return Recorded([*_with_delays(ordered, backlog, waits)], backlog, _latency(ordered, backlog))


def _with_delays(calls: list[Call], backlog: list[Work], waits: list[float]) -> Iterator[Call]:
    busy_until: dict[Any, float] = defaultdict(float)
    launched: dict[Any, float] = defaultdict(float)
    for work in backlog:
        busy_until[work.stream] = max(busy_until[work.stream], work.end)
    for call in calls:
        first = call.work[0]
        if first.start > max(first.launched, busy_until[first.stream]) + _IDLE:
            before, now = (
                bisect_right(waits, at) for at in (launched[first.stream], first.launched)
            )
            call = call._replace(held_until=first.start, has_wait=now > before)
        for work in call.work:
            busy_until[work.stream] = max(busy_until[work.stream], work.end)
            launched[work.stream] = work.launched
        yield call


def _in_rows(numbers: Any, width: int) -> Any:
    return zip(*(numbers[at::width] for at in range(width)), strict=True)


def _latency(calls: list[Call], backlog: list[Work]) -> float:
    """The usual time from a launch to its start on an idle GPU. An event takes as long."""
    everything = [*backlog, *(work for call in calls for work in call.work)]
    delays, busy_until = [], 0.0
    for work in sorted(everything, key=lambda work: work.start):
        if work.launched > busy_until + _IDLE:
            delays.append(work.start - work.launched)
        busy_until = max(busy_until, work.end)
    return min(_IDLE, max(0.0, statistics.median(delays))) if delays else 0.005
