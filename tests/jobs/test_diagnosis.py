"""The rule that names a hang's culprits, on states that are written out by hand."""

from dataclasses import replace

import pytest

import flopsx
from flopsx.combine.ranks.hangs import diagnose
from flopsx.reports.summary.hang import describe_hang
from flopsx.result.parts.hang import Call, GroupState, RankState
from flopsx.result.ranks import Rank
from tests.helpers import batch, linear


def group(name, members, reached, kind="all_reduce", size=8):
    return GroupState(name, tuple(members), reached, (Call(reached, kind, size),))


def waiting(rank, *groups, activity="communicating"):
    return RankState(rank, 40, activity, groups=groups)


def test_ranks_that_only_wait_for_other_waiting_ranks_are_innocent():
    # Two tensor-parallel pairs, and data-parallel groups across them. Rank 3 holds up rank 2 in
    # their pair and rank 1 across, and those hold up rank 0.
    hang = diagnose(
        [
            waiting(0, group("even", [0, 2], 5), group("low", [0, 1], 9)),
            waiting(1, group("odd", [1, 3], 5), group("low", [0, 1], 9)),
            waiting(2, group("high", [2, 3], 9), group("even", [0, 2], 4)),
            waiting(3, group("high", [2, 3], 8), group("odd", [1, 3], 4), activity="running"),
        ]
    )
    assert (hang.ranks, hang.waiting_ranks, hang.collective) == ((3,), (0, 1, 2), "all_reduce")


def test_two_culprits_are_both_named():
    states = [waiting(rank, group("0", range(4), 7 + rank % 2)) for rank in range(4)]
    states[0], states[2] = replace(states[0], activity="device"), RankState(2, 40, "died")
    assert diagnose(states).ranks == (0, 2)


def test_equal_collectives_of_different_sizes_are_a_mismatch_of_the_smaller_side():
    sizes = (64, 32, 64)
    hang = diagnose([waiting(n, group("0", range(3), 7, size=x)) for n, x in enumerate(sizes)])
    assert (hang.cause, hang.rank) == ("mismatch", 1)
    assert "rank 1 called all_reduce of 32 bytes, but ranks 0, 2 called" in describe_hang(hang)


def test_ranks_that_wait_for_each_other_in_different_groups_are_a_mismatch():
    first = waiting(0, group("a", [0, 1], 2), group("b", [0, 1], 1))
    second = waiting(1, group("b", [0, 1], 2), group("a", [0, 1], 1))
    assert diagnose([first, second]).cause == "mismatch"


def test_a_receive_waits_for_the_rank_that_has_not_sent():
    sender = waiting(0, group("0 (0 to 1)", [0, 1], 3, "send"), activity="running")
    hang = diagnose([sender, waiting(1, group("0 (0 to 1)", [0, 1], 4, "recv"))])
    assert (hang.rank, hang.collective, hang.waiting_ranks) == (0, "recv", (1,))


@pytest.mark.parametrize("activity", ["compiling", "saving", "evaluation", "idle"])
def test_a_rank_with_a_reason_holds_nobody_up(activity):
    late = waiting(1, group("0", [0, 1], 3), activity=activity)
    assert diagnose([waiting(0, group("0", [0, 1], 4)), late]) is None


def test_a_merge_names_the_culprit_from_the_files_of_the_ranks(tmp_path):
    one = flopsx.measure(linear(), batch())
    late = RankState(2, 40, "loading", file="data.py", line=7, groups=(group("0", range(3), 3),))
    states = [waiting(0, group("0", range(3), 4)), waiting(1, group("0", range(3), 4)), late]
    paths = [tmp_path / f"{rank}.json" for rank in range(3)]
    for state, path in zip(states, paths, strict=True):
        rank = Rank(state.rank, 3, "job")
        replace(one, rank=rank, state=state, hang=diagnose([state])).save(path)
    assert "flopsx merge" in flopsx.load(paths[0]).report()
    assert (
        flopsx.merge(paths)
        .report()
        .startswith("Hang: rank 2 is stuck in its data loader at data.py:7. Ranks 0-1 wait in")
    )
    assert flopsx.merge(paths[:2], partial=True).report().startswith("Hang: rank 2 does not answer")
