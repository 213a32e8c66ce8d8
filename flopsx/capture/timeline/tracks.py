"""Joins consecutive intervals of work in the same scopes into nested slices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from flopsx.capture.timeline.paths import Path, Paths
from flopsx.result.parts.timeline import Track

_START = itemgetter(0)


class Step(NamedTuple):
    number: int
    start: int
    end: int
    is_slowest: bool
    dropped: int
    # Start, end, the scope's account row (0 for a counted op), the op's row or 0, and thread.
    on_host: list[tuple[int, int, int, int, int]]
    # Start, duration, row, kernel, device and stream.
    on_streams: list[tuple[int, int, int, str | None, int, int]]


class _Slices:
    def __init__(self) -> None:
        self.end: int | None = None  # of the latest interval
        self._rows: list[list[int]] = []  # start, end, label
        self._open: list[list[int]] = []
        self._path: Path = ()

    def extend(self, path: Path, start: int, end: int, joins: int) -> None:
        """Add an interval. Up to `joins` outer slices of the previous interval are extended."""
        depth = min(joins, len(path), len(self._path))
        while path[:depth] != self._path[:depth]:
            depth -= 1
        self._close(depth)
        self._open += [[start, end, label] for label in path[depth:]]
        self._rows += self._open[depth:]
        self._path, self.end = path, end

    def add(self, path: Path, start: int, end: int) -> None:
        self._rows += [[start, end, label] for label in path]

    def track(self, kind: str, name: str, origin: int) -> Track:
        self._close(0)
        rows = sorted(self._rows, key=lambda row: (row[0], -row[1]))
        return Track(
            kind,
            name,
            tuple(label for _, _, label in rows),
            tuple(start - origin for start, _, _ in rows),
            tuple(end - start for start, end, _ in rows),
        )

    def _close(self, depth: int) -> None:
        for row in self._open[depth:]:
            row[1] = self.end or 0
        del self._open[depth:]


def earliest(steps: Sequence[Step]) -> int:
    """Return the earliest start: an interval may have begun before the step in which it ended."""
    starts = (
        work[0] for step in steps for part in (step.on_host, step.on_streams) for work in part
    )
    return min(min(starts, default=0), 0)


def thread_tracks(
    steps: Sequence[Step], paths: Paths, name_of: Callable[[int], str], origin: int
) -> Iterable[Track]:
    path_of = cache(lambda account, op: paths.around(account) + paths.op(op))
    threads: dict[int, _Slices] = defaultdict(_Slices)
    ops: dict[int, list[tuple[Path, int, int]]] = defaultdict(list)
    for step in steps:
        for start, end, account, op, thread in step.on_host:
            if not (path := path_of(account, op)):
                continue
            slices = threads[thread]
            if account:
                slices.extend(path, start, end, joins=len(path) * (slices.end == start))
            else:
                ops[thread].append((path, start, max(start, end)))
    for thread, slices in threads.items():
        for each in ops[thread]:  # last, so that an op as long as its scope is nested in it
            slices.add(*each)
        yield slices.track("thread", name_of(thread), origin)


def stream_tracks(
    steps: Sequence[Step], paths: Paths, device_type: str, origin: int
) -> Iterable[Track]:
    path_of, around = cache(paths.on_stream), cache(paths.around)
    streams: dict[tuple[int, int], _Slices] = defaultdict(_Slices)
    for step in steps:
        begun = set()
        for start, duration, row, kernel, device, stream in sorted(step.on_streams, key=_START):
            if not (path := path_of(row, kernel)):
                continue
            slices = streams[device, stream]
            # A stream runs one thing at a time, whatever the clocks say.
            begin = start if slices.end is None else max(start, slices.end)
            joins = len(around(row)) if slices in begun else 0
            slices.extend(path, begin, begin + duration, joins)
            begun.add(slices)
    for (device, stream), slices in sorted(streams.items()):
        yield slices.track("stream", f"{device_type}:{device} stream {stream}", origin)
