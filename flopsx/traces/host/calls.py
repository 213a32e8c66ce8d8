"""Makes one call of the several events of a collective, and finds the waits for gloo's."""

from collections import defaultdict, deque

from flopsx.traces.accounts import Call, Ledger, Row
from flopsx.traces.host.frames import Frame, Thread
from flopsx.traces.reading.labels import Label, Role
from flopsx.traces.reading.messages import CollectiveInfo, buffer_of, kind_of
from flopsx.traces.reading.operands import operands_of


class Calls:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._queued: defaultdict[str | None, deque[tuple[Call, Thread]]] = defaultdict(deque)

    def enter(self, frame: Frame, label: Label, thread: Thread, start: int) -> Frame:
        """Returns the frame of a collective's op, or of a back end's record of one."""
        message = (label.message or CollectiveInfo()).joined(CollectiveInfo(kind_of(label.name)))
        call = frame.owner if type(frame.owner) is Call else None
        if call is None and frame.is_closed:
            return frame
        if label.name.startswith("gloo:"):
            # gloo works on threads of its own, in the order of the calls.
            if queued := self._queued[message.name]:
                call, caller = queued.popleft()
                _describe(call, label, message)
                caller.transfers.append((start, frame.end, call))
            return frame._replace(is_closed=True)
        if call is None and label.name.endswith(":coalesced"):
            call = thread.last_call
        if call is None:
            call = self._ledger.call(frame.account, message)
            if label.role is Role.COLLECTIVE:
                self._queued[message.name].append((call, thread))
        if message.name:
            thread.last_call = call
        _describe(call, label, message)
        return frame._replace(owner=call, is_closed=True, is_timed=True)


def _describe(call: Call, label: Label, message: CollectiveInfo) -> None:
    elements, width = buffer_of((label.inputs and operands_of(label.inputs)) or ())
    call.elements = max(call.elements or 0, elements or 0) or None
    if call.elements and width and message.bytes is None:
        message = message._replace(bytes=call.elements * width)
    call.message = call.message.joined(message)


def charge_waits(thread: Thread, now: int) -> None:
    """No event marks a wait, but a thread that ran nothing until a transfer ended has waited."""
    ended = sorted((each for each in thread.transfers if each[1] <= now), key=lambda each: each[1])
    thread.transfers = [each for each in thread.transfers if each[1] > now]
    since = thread.time
    for start, end, call in ended:
        since = max(since, start, *(each.end for each in thread.stack if each.end <= end))
        around = next(each for each in reversed(thread.stack) if each.end > end)
        if end > since and type(around.owner) is not Row and around.owner is not call:
            around.account.host -= (end - since) * around.is_timed
            call.account.host += end - since
            call.host += end - since
            since = end
