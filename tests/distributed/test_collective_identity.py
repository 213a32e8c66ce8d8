"""A collective's row names its process group, and has the sequence number of its latest call."""

import pytest

import flopsx
from tests.distributed.launch import launch


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, launch("tests.distributed.identity_job", folder=folder)


def rows_of(profile, names):
    """The size, calls and sequence number of each row, by its name and the job's group."""
    keys = {name: key for key, name in names.items()} | {None: None}
    rows = {
        (r.name, keys[r.group]): (r.group_size, r.calls, r.sequence) for r in profile.collectives
    }
    assert len(rows) == len(profile.collectives)
    return rows


@pytest.mark.parametrize("rank", [0, 1])
def test_groups_of_one_size_have_rows_and_numbers_of_their_own(job, rank):
    folder, ranks = job
    assert rows_of(flopsx.load(folder / f"whole.rank{rank}.json"), ranks[rank]["names"]) == {
        ("all_reduce", "world"): (2, 2, 5),  # three calls came before the profile
        ("broadcast", "pair"): (2, 4, 5),
        ("all_reduce", "pair"): (2, 2, 6),
        ("all_reduce", "alone"): (1, 2, 2),
        (["send", "recv"][rank], "world"): (2, 1, None),
    }


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("step", [0, 1])
def test_a_window_has_its_own_calls_and_the_number_that_torch_has(job, step, rank):
    folder, ranks = job
    window = flopsx.load(folder / f"window{step}.rank{rank}.json")
    counts = ranks[rank]["counts"][step]
    assert rows_of(window, ranks[rank]["names"]) == {
        ("all_reduce", "world"): (2, 1, counts["world"]),
        ("broadcast", "pair"): (2, 2, counts["pair"] - 1),
        ("all_reduce", "pair"): (2, 1, counts["pair"]),
        ("all_reduce", "alone"): (1, 1, counts["alone"]),
    }


def test_merging_adds_calls_and_joins_the_groups_of_one_size(job):
    folder, ranks = job
    merged, names = flopsx.merge(folder.glob("whole.rank*.json")), ranks[0]["names"]
    assert {(r.name, r.group_size): (r.calls, r.group, r.sequence) for r in merged.collectives} == {
        ("broadcast", 2): (8, names["pair"], 5),
        ("all_reduce", 2): (8, None, None),
        ("all_reduce", 1): (4, None, None),
        ("send", 2): (1, names["world"], None),
        ("recv", 2): (1, names["world"], None),
    }
