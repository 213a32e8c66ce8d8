"""Checks that the profiles are the ranks of one job, each of them once."""

from collections.abc import Iterator

from flopsx.result.caveat import Caveat, Kind
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Rank, describe_ranks

# No job has more ranks. Listing the missing ranks of a far larger one would fill the memory.
_MOST_RANKS = 2**20

_MISSING_RANKS = Kind(
    "missing ranks",
    "In this job {subject}. All figures cover only the other ranks: nothing is scaled up, and a "
    "pipeline stage may be absent.",
)
_DIFFERENT_LAUNCHES = Kind(
    "different launches",
    "{subject}. Either their machines' clocks differ, or they are from different launches.",
)
# How far the times of one machine's processes, and the clocks of two machines, may be off.
_SAME_HOST_SECONDS, _OTHER_HOST_SECONDS = 0.05, 2.0


class RankValidator:
    def __init__(self) -> None:
        self.world_size = 0
        self._labels: dict[int, str] = {}
        # For each host, the last start and the first end of a rank, with their labels.
        self._spans: dict[str, tuple[tuple[float, str], tuple[float, str]]] = {}
        self._first: tuple[str, Rank, bool] | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted(self._labels))

    def admit(self, profile: ProfileData, label: str) -> Rank:
        rank = profile.rank
        if profile.job is not None:
            raise ValueError(f"{label} is merged already: give the ranks' own profiles")
        if rank is None:
            raise ValueError(
                f"{label} was not taken in a distributed job, so it has no rank. "
                "To compare two runs, use diff"
            )
        if rank.number >= rank.world_size:
            raise ValueError(f"{label} is damaged: it is rank {rank.number} of {rank.world_size}")
        if rank.world_size > _MOST_RANKS:
            raise ValueError(
                f"{label} is damaged: its world_size is {rank.world_size:,}, and a job can have "
                f"{_MOST_RANKS:,} ranks at most"
            )
        counted = profile.total.forward.macs is not None
        first, other, other_counted = self._first = self._first or (label, rank, counted)
        if other.world_size != rank.world_size:
            raise ValueError(
                f"{first} and {label} are from different jobs, one of {other.world_size:,} ranks "
                f"and one of {rank.world_size:,}"
            )
        if other.job_id != rank.job_id:
            raise ValueError(
                f"{first} and {label} are from different jobs: they were not launched together. "
                "One file may be left over from an earlier run"
            )
        if rank.number in self._labels:
            raise ValueError(
                f"rank {rank.number} is given twice, as {self._labels[rank.number]} and as {label}"
            )
        if counted != other_counted:
            raise ValueError(
                f'only one of {first} and {label} has counts: the other used detail="module"'
                " or record_shapes=False"
            )
        if life := profile.lifetime:
            own = (life.started, label), (life.ended, label)
            start, end = self._spans.get(life.host, own)
            start, end = self._spans[life.host] = max(start, own[0]), min(end, own[1])
            if start[0] > end[0] + _SAME_HOST_SECONDS:
                raise ValueError(
                    f"{end[1]} and {start[1]} are from different jobs: they were not launched "
                    "together. The first may be left over from an earlier run"
                )
        self.world_size = rank.world_size
        self._labels[rank.number] = label
        return rank

    def check_complete(self, partial: bool) -> None:
        if not self._labels:
            raise ValueError("there are no profiles to merge")
        if not partial and (missing := self._missing()):
            raise ValueError(
                f"{missing}. To merge the rest, pass partial=True, or --partial on the command line"
            )

    def caveats(self) -> Iterator[Caveat]:
        if missing := self._missing():
            yield _MISSING_RANKS(missing, self.world_size - len(self._labels))
        if spans := self._spans.values():
            start, end = max(each[0] for each in spans), min(each[1] for each in spans)
            if start[0] > end[0] + _OTHER_HOST_SECONDS:
                yield _DIFFERENT_LAUNCHES(
                    f"{end[1]} ended before the process of {start[1]} started"
                )

    def _missing(self) -> str | None:
        missing = [rank for rank in range(self.world_size) if rank not in self._labels]
        if not missing:
            return None
        verb = "is" if len(missing) == 1 else "are"
        return f"{describe_ranks(missing)} of {self.world_size:,} {verb} missing"
