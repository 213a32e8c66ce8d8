"""What a profile holds about a distributed job."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from flopsx.result.metrics import seconds_of
from flopsx.result.tuples import LaterFields

_MOST_RUNS = 8


class Rank(NamedTuple):
    """The process that a profile was taken in. `stages` are the pipeline stages that it ran."""

    number: int
    world_size: int
    job_id: str
    stages: tuple[int, ...] = ()


class Collective(NamedTuple):
    """The calls of one collective, or of send or recv, that one module started in one phase.

    `bytes` sums the larger of each call's input and output. The times are those spent in the calls
    and in waiting for them later. A row named "wait" has the waits for work of unknown origin.
    """

    name: str
    module: str | None
    phase: str
    group_size: int | None
    calls: int
    bytes: int
    host_seconds: float | None
    device_seconds: float | None

    @property
    def wait_seconds(self) -> float | None:
        """How long the rank waited: on its stream where there is one."""
        return seconds_of(self)


class Transfer(NamedTuple):
    """The kernels of the `Collective` with the same first four fields, by kernel records.

    `kernel_seconds` is their true duration, and `busy_seconds` the part that nothing hid.
    """

    name: str
    module: str | None
    phase: str
    group_size: int | None
    kernel_seconds: float
    busy_seconds: float | None

    @property
    def hidden_share(self) -> float | None:
        if self.busy_seconds is None or not self.kernel_seconds:
            return None
        return 1 - self.busy_seconds / self.kernel_seconds


class RankTime(NamedTuple):
    """Seconds a step, without the waits for communication."""

    rank: int
    seconds: float


class Spread(NamedTuple):
    """A module's time, its children's included, over the ranks that ran it. None is the step."""

    module: str | None
    ranks: int
    fastest: RankTime
    median: RankTime
    slowest: RankTime


class Straggler(NamedTuple):
    """It works `lost_seconds` a step longer than the median rank, which is `share` of a step.

    It loses most in the own code of `module`, namely `module_seconds`. None is outside any module.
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


class _Job(NamedTuple):
    world_size: int
    ranks: tuple[int, ...]
    spreads: tuple[Spread, ...]
    stragglers: tuple[Straggler, ...]
    partly_used: tuple[PartlyUsed, ...]


class Job(LaterFields, _Job):
    """What merging found. `ranks` are those that were merged.

    `waits_for_data` has the stragglers that wait for their loaders longer than the median rank,
    each with the seconds a step by which it does.
    """

    waits_for_data: tuple[RankTime, ...] = ()


def describe_ranks(ranks: Iterable[int]) -> str:
    """[0, 1, 2, 7] is "ranks 0-2, 7"."""
    numbers = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    parts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    tail = f" and {more:,} more" if more else ""
    return f"rank{'' if len(numbers) == 1 else 's'} {', '.join(parts)}{tail}"
