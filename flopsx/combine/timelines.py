"""The timelines of a job's ranks, side by side."""

from collections.abc import Iterable, Iterator

from flopsx.result.caveat import Caveat
from flopsx.result.parts.timeline import LEFT_OUT_RANKS, MOST_SLICES, Timeline


class Timelines:
    """Keeps the timelines of the lowest ranks that fit, in whatever order the ranks are added."""

    def __init__(self) -> None:
        self._kept: dict[int, Timeline] = {}
        self._left_out: list[int] = []
        self._slices = 0

    def add(self, timelines: Iterable[Timeline], rank: int) -> None:
        for timeline in timelines:
            if self._left_out and rank > min(self._left_out):
                self._left_out.append(rank)
                continue
            self._kept[rank] = timeline
            self._slices += timeline.slices
            while self._slices > MOST_SLICES and len(self._kept) > 1:
                self._left_out.append(max(self._kept))
                self._slices -= self._kept.pop(self._left_out[-1]).slices

    def joined(self) -> tuple[Timeline, ...]:
        return tuple(self._kept[rank] for rank in sorted(self._kept))

    def caveats(self) -> Iterator[Caveat]:
        if self._left_out:
            yield LEFT_OUT_RANKS(str(min(self._left_out)), len(self._left_out))
