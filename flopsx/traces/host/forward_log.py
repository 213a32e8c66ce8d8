"""Finds the place in the forward pass that made a backward node."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

from flopsx.traces.accounts import Account


@dataclass(slots=True, eq=False)
class _Thread:
    """Each entry is where the ops from its sequence number and its time on ran."""

    sequences: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[int]" = field(default_factory=lambda: array("q"))
    places: list[tuple[Account, Account | None]] = field(default_factory=list)
    latest: int = -1


class ForwardLog:
    """A place is an account, and that of the checkpoint around it, if any.

    Each thread numbers its own nodes, and a node names its thread by an id that no op has. An arrow
    in the trace tells the thread. Without one, it is the thread whose numbers come closest.
    """

    def __init__(self, thread_count: int, flows: "array[int]") -> None:
        self._threads = [_Thread() for _ in range(thread_count)]
        self._by_id: dict[int, _Thread] = {}
        self._arrows = sorted(zip(flows[2::4], flows[3::4], flows[0::4], flows[1::4], strict=True))

    def note(
        self, thread: int, sequence: int, time: int, account: Account, checkpoint: Account | None
    ) -> None:
        """Takes each forward op in order of time. An op without a sequence number has -1."""
        log = self._threads[thread]
        log.latest = max(log.latest, sequence)
        if not log.places or log.places[-1] != (account, checkpoint):
            log.sequences.append(log.latest)
            log.times.append(time)
            log.places.append((account, checkpoint))

    def find(
        self, thread: int, start: int, end: int, sequence: int, forward_id: int
    ) -> tuple[Account, Account | None] | None:
        """Returns None if the forward pass came before the trace."""
        log = self._by_id.get(forward_id)
        if log is None or sequence < 0:
            at = bisect_left(self._arrows, (thread, start))
            if at < len(self._arrows) and self._arrows[at][:2] <= (thread, end):
                log, time = self._threads[self._arrows[at][2]], self._arrows[at][3]
                if sequence < 0:
                    at = bisect_right(log.times, time)
                    return log.places[at - 1] if at else None
            else:
                log = self._closest(sequence)
            if log is None:
                return None
            self._by_id[forward_id] = log
        # Ops that make no node have the number of the next one, so the last with a number made it.
        at = bisect_right(log.sequences, sequence)
        return log.places[at - 1] if at and sequence <= log.latest else None

    def _closest(self, sequence: int) -> _Thread | None:
        free = (each for each in self._threads if each not in self._by_id.values())
        fitting = (each for each in free if each.places and each.sequences[0] <= sequence)
        covering = [each for each in fitting if 0 <= sequence <= each.latest]
        return min(covering, key=lambda each: each.latest, default=None)
