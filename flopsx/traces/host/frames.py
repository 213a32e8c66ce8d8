"""The stack of open events on each thread."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.traces.accounts import Account, Call, Row


class Frame(NamedTuple):
    end: int
    account: Account
    is_timed: bool = False  # whether its time is in the account's
    owner: Row | Call | None = None  # has the time of the frame, less that of the ops within it
    is_closed: bool = False  # the owner has all the time, and the events within it are not listed
    checkpoint: Account | None = None  # where the checkpoint around it was made
    is_in_node: bool = False


@dataclass(slots=True)
class Thread:
    stack: list[Frame]
    time: int = 0  # when its latest event began
    longest: int = 0  # the longest stretch in one frame since the last launch
    slowest: Frame | None = None
    last_node: Frame | None = None
    wrapped: str = ""  # the node that the engine's latest event is for
    last_call: Call | None = None
    is_autograd_worker: bool | None = None
    # The start and end of each transfer that another thread carries out for this one.
    transfers: list[tuple[int, int, Call]] = field(default_factory=list)


def pass_time(thread: Thread, depth: int, now: int) -> None:
    """Finds the longest stretch that the thread has spent in one frame, up to `now`."""
    stack, time = thread.stack, thread.time
    for frame in stack[: depth - 1 : -1]:
        if frame[0] - time > thread.longest:
            thread.longest, thread.slowest = frame[0] - time, frame
        time = frame[0]
    if now - time > thread.longest:
        thread.longest, thread.slowest = now - time, stack[depth - 1]
