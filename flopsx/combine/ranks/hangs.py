"""Finds the ranks that hold a job up.

A rank waits for another if it has reached more of a group's collectives. Most ranks of a hung job
wait for ranks that wait themselves, so a culprit is a rank that is waited for, and does not wait.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flopsx.result.parts.hang import ABSENT, EXCUSED, Call, GroupState, Hang, RankState
from flopsx.result.profile import ProfileData

_Group = dict[int, GroupState]  # by rank
_UNEQUAL_SIZES = ("all_to_all", "gather", "scatter", "send", "recv")


def hang_of(profiles: Mapping[int, ProfileData], world_size: int) -> Hang | None:
    """Diagnose the ranks' own profiles. A rank without a state in its profile counts as silent."""
    states = {rank: each.state for rank, each in profiles.items() if each.state}
    if not states:
        return None
    seconds = min(each.seconds for each in states.values())
    ranks = range(world_size)
    return diagnose([states.get(rank) or RankState(rank, seconds, "silent") for rank in ranks])


def diagnose(states: Sequence[RankState]) -> Hang | None:
    """Return None if the job only waits for a rank that compiles, saves or evaluates."""
    by_rank = {state.rank or 0: state for state in states}
    present = {rank: each for rank, each in by_rank.items() if each.activity not in ABSENT}
    if not present:  # nothing waits for those that have ended
        silent = [rank for rank, each in by_rank.items() if each.activity == "silent"]
        return _held_up_by(silent, by_rank) if silent else None
    groups: defaultdict[str, _Group] = defaultdict(dict)
    for rank, state in present.items():
        for its in state.groups:
            groups[its.name][rank] = its

    waits: dict[int, GroupState] = {}
    awaited: defaultdict[int, list[GroupState]] = defaultdict(list)
    for group in groups.values():
        if mismatch := _different_calls(group, by_rank):
            return mismatch
        ahead = max(group.values(), key=lambda each: each.reached)
        known = (rank for rank in ahead.members if rank in by_rank)
        reached = {rank: group[rank].reached if rank in group else -1 for rank in known}
        least, is_short = min(each.reached for each in group.values()), len(reached) > len(group)
        for rank, each in group.items():
            may_wait = each.reached == ahead.reached or present[rank].activity == "communicating"
            if each.reached > least or (is_short and may_wait):
                waits[rank] = each
        for rank in (rank for rank, number in reached.items() if number < ahead.reached):
            awaited[rank].append(ahead)

    if culprits := [rank for rank in awaited if rank not in waits]:
        if all(by_rank[rank].activity in EXCUSED for rank in culprits):
            return None
        if all(each.activity in EXCUSED for each in present.values()):
            return None  # as when the other ranks have finished, and the first one saves
        culprits = [rank for rank in culprits if by_rank[rank].activity not in EXCUSED]
        hang = _held_up_by(culprits, by_rank)
        return _with_collective(hang, [groups[x.name] for x in awaited[min(culprits)]], present)
    if waits:  # each waits for another, in different groups
        sides = {rank: f"{_name_of(group)} in group {group.name}" for rank, group in waits.items()}
        return _mismatch(sides, None, by_rank)
    if any(each.activity in EXCUSED for each in present.values()):
        return None
    if stuck := [rank for rank, each in present.items() if each.activity != "communicating"]:
        return _held_up_by(stuck, by_rank)
    first_state = present[min(present)]
    hang = _held_up_by(list(present), by_rank)
    waiting = tuple(sorted(present)) if first_state.rank is not None else ()
    return replace(hang, cause="unknown", rank=None, ranks=(), waiting_ranks=waiting)


def _held_up_by(culprits: list[int], by_rank: dict[int, RankState]) -> Hang:
    state = by_rank[min(culprits)]
    others = (rank for rank in by_rank if by_rank[rank].activity not in ABSENT)
    return Hang(
        min(each.seconds for each in by_rank.values() if each.activity != "exited"),
        *(state.activity, state.rank, state.module, state.phase, state.op, state.file, state.line),
        waiting_ranks=tuple(sorted(set(others) - set(culprits))),
        ranks=tuple(sorted(culprits)) if state.rank is not None else (),
    )


def _with_collective(hang: Hang, groups: list[_Group], present: dict[int, RankState]) -> Hang:
    """Of the groups that the first culprit is behind in, name the one that most ranks are in."""

    def inside(group: _Group) -> list[int]:
        ranks = (rank for rank in group if rank not in hang.ranks)
        return [rank for rank in ranks if present[rank].groups[0] is group[rank]]

    group = max(groups, key=lambda each: len(inside(each)))
    ahead = max(group.values(), key=lambda each: each.reached)
    ranks = inside(group) or [rank for rank in group if group[rank].reached == ahead.reached]
    own = group.get(hang.rank or 0)
    name = _name_of(ahead, own.reached + 1 if own else None)
    return replace(hang, collective=name, group=ahead.name, in_collective=tuple(sorted(ranks)))


def _name_of(group: GroupState, number: int | None = None) -> str:
    """The collective with this number, or else the last one that was reached."""
    names = {call.number: call.name for call in group.calls}
    return names.get(number or group.reached) or names.get(group.reached) or "a collective"


def _different_calls(group: _Group, by_rank: dict[int, RankState]) -> Hang | None:
    by_number: defaultdict[int, dict[int, Call]] = defaultdict(dict)
    for rank, state in group.items():
        for call in state.calls:
            by_number[call.number][rank] = call
    for _, calls in sorted(by_number.items()):
        sides = {rank: call.name for rank, call in calls.items()}
        if len(set(sides.values())) == 1 and next(iter(sides.values())) not in _UNEQUAL_SIZES:
            sides = {rank: f"{call.name} of {call.bytes:,} bytes" for rank, call in calls.items()}
        if len(set(sides.values())) > 1 and set(sides.values()) != {"send", "recv"}:
            return _mismatch(sides, next(iter(group.values())).name, by_rank)
    return None


def _mismatch(calls: dict[int, str], group: str | None, by_rank: dict[int, RankState]) -> Hang:
    """The smallest side is taken to be wrong. Of equal sides, that without the first rank is."""
    sides: defaultdict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        sides[call].append(rank)
    ordered = sorted(sides.items(), key=lambda side: (len(side[1]), -side[1][0]))
    return replace(
        _held_up_by(ordered[0][1], by_rank),
        cause="mismatch",
        collective=ordered[-1][0].partition(" ")[0],
        group=group,
        mismatch=tuple((call, tuple(ranks)) for call, ranks in (ordered[0], ordered[-1])),
    )
