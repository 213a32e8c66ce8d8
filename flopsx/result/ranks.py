"""What a profile holds about a distributed job."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

_MOST_RUNS = 8


class Rank(NamedTuple):
    """The process that a profile was taken in. `stages` are the pipeline stages that it ran."""

    number: int
    world_size: int
    job_id: str
    stages: tuple[int, ...] = ()


class Lifetime(NamedTuple):
    """When a rank's process started and was last profiled, in seconds since 1970.

    The lifetimes of a job's ranks overlap. `host` is a digest that tells whose clock it was.
    """

    host: str
    started: float
    ended: float


class Collective(NamedTuple):
    """The calls of one collective, or of send or recv, that one module started in one phase.

    `bytes` sums the larger of each call's input and output. The host and stream times were spent in
    the calls and in later waits for them. A row named "wait" has the waits of unknown origin. With
    kernel records, `kernel_seconds` is the duration of the kernels, and `busy_seconds` is the part
    that no other kernel overlapped. `group` is torch's name for the process group, and `sequence`
    is the number that the group gave to the row's latest call, counting from 1.
    """

    name: str
    module: str | None
    phase: str
    group_size: int | None
    calls: int
    bytes: int | None
    host_seconds: float | None
    device_seconds: float | None
    kernel_seconds: float | None = None
    busy_seconds: float | None = None
    group: str | None = None
    sequence: int | None = None

    @property
    def wait_seconds(self) -> float | None:
        """How long the rank waited: on its stream if one was timed, or else on the host."""
        return self.host_seconds if self.device_seconds is None else self.device_seconds

    @property
    def hidden_share(self) -> float | None:
        """The share of the kernels' time that other kernels overlapped."""
        if self.busy_seconds is None or not self.kernel_seconds:
            return None
        return 1 - self.busy_seconds / self.kernel_seconds


class RankTime(NamedTuple):
    """A rank's seconds per step, without its waits for communication."""

    rank: int
    seconds: float


class Spread(NamedTuple):
    """How a module's inclusive time varies over the ranks. The module None is the whole step."""

    module: str | None
    ranks: int
    fastest: RankTime
    median: RankTime
    slowest: RankTime


class Straggler(NamedTuple):
    """A rank that works `lost_seconds` per step longer than the median, or `share` of a step.

    The rank loses the most time, `module_seconds`, in the own code of `module`. None stands for the
    code outside any module.
    """

    rank: int
    lost_seconds: float
    share: float
    module: str | None
    module_seconds: float


class PartlyUsed(NamedTuple):
    """A parameter that got a gradient on the ranks `used_on`, and never on `unused_on`."""

    name: str
    size: int
    used_on: tuple[int, ...]
    unused_on: tuple[int, ...]


class Job(NamedTuple):
    """What `merge()` found about the `ranks` that it was given.

    `waits_for_data` has the stragglers that wait longer for their data loaders than the median
    rank does, each with the extra seconds per step. `times` has every rank's time.
    """

    world_size: int
    ranks: tuple[int, ...]
    spreads: tuple[Spread, ...]
    stragglers: tuple[Straggler, ...]
    partly_used: tuple[PartlyUsed, ...]
    waits_for_data: tuple[RankTime, ...] = ()
    times: tuple[RankTime, ...] = ()


def describe_ranks(ranks: Iterable[int]) -> str:
    """Lists ranks briefly: [0, 1, 2, 7] gives "ranks 0-2, 7"."""
    numbers = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    tail = f" and {more:,} more" if more else ""
    return f"rank{'' if len(numbers) == 1 else 's'} {', '.join(parts)}{tail}"
