"""A job that has stopped making progress, and what each of its ranks was doing."""

from dataclasses import dataclass
from typing import NamedTuple

# A rank that does one of these may take as long as it needs.
EXCUSED = ("compiling", "saving", "evaluation", "idle")
# What a rank's launcher, or a merge, knows of a rank that gave no state.
ABSENT = ("died", "exited", "silent")


class Call(NamedTuple):
    """A collective, with its sequence `number` in its group."""

    number: int
    name: str
    bytes: int = 0


@dataclass(frozen=True, slots=True)
class GroupState:
    """How many of a process group's collectives a rank has `reached`, and the latest `calls`.

    On a GPU, a collective is reached when the stream gets to it. The sends and receives between two
    ranks count as a group of their own.
    """

    name: str
    members: tuple[int, ...]
    reached: int
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True, slots=True)
class RankState:
    """Where a process has been for `seconds` without progress.

    `activity` is "running", "communicating", "loading" or "device", or in `EXCUSED` or `ABSENT`.
    `groups` begins with the group whose collective was reached last.
    """

    rank: int | None
    seconds: float
    activity: str
    module: str | None = None
    phase: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    groups: tuple[GroupState, ...] = ()


@dataclass(frozen=True, slots=True)
class Hang:
    """The `rank` that holds a job up, where it is, and the `collective` that others wait in.

    `cause` is that rank's activity, "mismatch" if ranks called different collectives, or "unknown"
    if the ranks that were seen all wait for others. `ranks` has all the ranks that hold the job up.
    Of the `waiting_ranks`, those `in_collective` wait for them directly.
    `mismatch` lists what the two sides of a mismatch called, with their ranks.
    """

    seconds: float
    cause: str
    rank: int | None = None
    module: str | None = None
    phase: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    waiting_ranks: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    collective: str | None = None
    group: str | None = None
    in_collective: tuple[int, ...] = ()
    mismatch: tuple[tuple[str, tuple[int, ...]], ...] = ()
