"""Sorts the processes of a command into jobs, and makes one profile of each job."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flopsx.combine.ranks.hangs import diagnose
from flopsx.facade import Profile, load, merge
from flopsx.launch.command import is_alive
from flopsx.launch.handover import Handover, Status
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.parts.hang import Hang, RankState
from flopsx.result.ranks import Rank, describe_ranks

_ABRUPT = Kind(
    "abrupt end",
    "{subject} ended abruptly, as after SIGKILL or a crash. The profile has what was last handed "
    "over, and lacks the final {count} s or so.",
)
_LOST = Kind("abrupt end", "{subject} ended abruptly, before any profile was handed over.")


class Job:
    """The ranks of one distributed job, or processes without ranks that ran at the same time."""

    def __init__(self, handover: Handover, first: Status) -> None:
        self._handover = handover
        self.members, self._updated = [first], first.updated
        self._numbers = {first.rank and first.rank.number}

    def admit(self, status: Status) -> bool:
        ours, its = self.members[0].rank, status.rank
        if ours and its:
            is_same_job = (ours.world_size, ours.job_id) == (its.world_size, its.job_id)
            fits = is_same_job and its.number not in self._numbers
        else:
            fits = not (ours or its)
        if not fits or status.started > self._updated:
            return False
        self.members.append(status)
        self._updated = max(self._updated, status.updated)
        self._numbers.add(its and its.number)
        return True

    @property
    def saved(self) -> list[Status]:
        return [each for each in self.members if each.saved]

    @property
    def spans_nodes(self) -> bool:
        """Whether some of its ranks belong to other launchers."""
        first = self.members[0]
        is_short = first.rank is not None and len(self.members) < first.rank.world_size
        return is_short and len(self.members) >= (first.local_size or 1)

    @property
    def is_one_rank(self) -> bool:
        """Under `torchrun -m flopsx run`, each rank has a launcher of its own."""
        is_alone = len(self.members) == 1 and self.members[0].rank is not None
        return is_alone and (self.spans_nodes or "RANK" in os.environ)

    @property
    def is_reported_here(self) -> bool:
        """Of the launchers of one job, only that of rank 0 prints a report."""
        return 0 in self._numbers or not (self.spans_nodes or self.is_one_rank)

    def seconds(self) -> float:
        return sum(each.updated - each.started for each in self.saved)

    def profile(self) -> Profile:
        if len(saved := self.saved) == 1 and not (saved[0].rank and saved[0].rank.world_size > 1):
            profile = self.profile_of(saved[0])
        elif saved[0].rank:
            profile = merge((self._handover.profile_of(each.pid) for each in saved), partial=True)
        else:
            profile = merge(
                replace(self.profile_of(each), rank=Rank(number, len(saved), ""), lifetime=None)
                for number, each in enumerate(saved)
            )
        return replace(
            profile, hang=self.hang(), caveats=(*self.abrupt_end_caveats(), *profile.caveats)
        )

    def profile_of(self, member: Status) -> Profile:
        return load(self._handover.profile_of(member.pid))

    def abrupt_end_caveats(self) -> Iterator[Caveat]:
        dead = [each for each in self.members if _has_died(each)]
        if saved := [each for each in dead if each.saved]:
            yield _ABRUPT(_name(saved), round(max(x.updated - (x.saved or 0) for x in saved)) or 1)
        if unsaved := [each for each in dead if not each.saved]:
            yield _LOST(_name(unsaved))

    def hang(self) -> Hang | None:
        states = list(map(_state_of, self.members))
        if self.members[0].rank is None:  # such processes do not wait for each other
            hangs = (diagnose([each]) for each in states if each and each.activity != "died")
            return next(filter(None, hangs), None)
        known = [each for each in states if each]
        return diagnose(known) if len(known) == len(states) else None


def jobs_in(handover: Handover) -> list[Job]:
    """Return the jobs that have run a model, the longest first."""
    jobs: list[Job] = []
    for status in handover.statuses():
        is_of_interest = status.saved or status.rank or _has_died(status)
        if is_of_interest and not any(job.admit(status) for job in reversed(jobs)):
            jobs.append(Job(handover, status))
    return sorted(jobs, key=Job.seconds, reverse=True)


def _has_died(status: Status) -> bool:
    return not status.is_final and not is_alive(status.pid)


def _state_of(status: Status) -> RankState | None:
    """Return None for a process that makes progress."""
    number, silence = status.rank and status.rank.number, time.time() - status.updated
    if not is_alive(status.pid):
        return status.stuck or RankState(number, silence, "exited" if status.is_final else "died")
    if status.is_final or status.hang_after is None:
        return status.stuck
    if silence > status.hang_after and not status.stuck:
        return RankState(number, silence, "silent")
    return status.stuck and replace(status.stuck, seconds=status.stuck.seconds + silence)


def _name(processes: Sequence[Status]) -> str:
    if ranks := [each.rank.number for each in processes if each.rank]:
        return describe_ranks(ranks).capitalize()
    return "A process" if len(processes) == 1 else f"{len(processes)} processes"
