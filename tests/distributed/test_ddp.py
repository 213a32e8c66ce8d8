import pytest

import flopsx
from tests.deepspeed.reading import summary_of
from tests.distributed.launch import launch
from tests.distributed.models import FAULTS, SOUND_MACS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch("tests.distributed.ddp_job", folder=folder)


@pytest.mark.parametrize("case", ["raise marked=True", "raise marked=False", "raise config"])
def test_raise_names_the_parameters_before_ddp_fails_with_indices(ranks, case):
    for rank in ranks:
        assert "Expected to have finished reduction" in rank["bare"]
        assert "idle.weight" not in rank["bare"]
        assert rank[case].startswith("RuntimeError: flopsx:")
        for part in ("wasted.weight", "idle.weight", "find_unused_parameters=True"):
            assert part in rank[case]


def test_warn_speaks_and_leaves_ddp_to_its_own_error(ranks):
    for rank in ranks:
        (warning,) = rank["warnings"]
        assert "idle.weight" in warning
        assert "Expected to have finished reduction" in rank["after warning"]


def test_they_are_still_named_where_ddp_allows_them(ranks):
    for rank in ranks:
        assert rank["allowed"] == [[*fault, 0, 3] for fault in FAULTS]


def test_a_gradient_from_the_other_rank_does_not_hide_an_unused_parameter(ranks):
    assert [rank["one rank"] for rank in ranks] == [
        [],
        [["b.weight", 32, "its module never ran", 0, 3]],
    ]


def test_accumulation_bucket_views_and_checkpointing_raise_no_alarm(ranks):
    assert [rank["sound"] for rank in ranks] == [[[]] * 4] * 2


def test_only_rank_zero_reports_a_configured_step(ranks):
    assert 2 * SOUND_MACS == 1280
    assert summary_of(ranks[0]["report"])["fwd MACs per GPU"] == "1.28 KMACs"
    assert ranks[1]["report"] == ""


@pytest.mark.usefixtures("ranks")
def test_the_wait_for_buffers_belongs_to_their_broadcast(folder):
    profile = flopsx.load(folder / "late0.json")
    (row,) = (row for row in profile.collectives if row.name == "broadcast")
    assert (row.calls, row.bytes) == (4, 4 * 8 * 4)
    assert row.wait_seconds > 4 * 0.1
    first = profile.analysis.findings[0]
    assert (first.kind, first.op) == ("communication", "broadcast")


@pytest.mark.usefixtures("ranks")
def test_the_rank_with_the_slow_loader_is_the_straggler(folder):
    merged = flopsx.merge([folder / "late0.json", folder / "late1.json"])
    assert [(each.rank, each.module) for each in merged.job.stragglers] == [(1, None)]
    merged.save(folder / "merged.json")
    first = flopsx.load(folder / "merged.json").analysis.findings[0]
    assert first.text.startswith("Rank 1 is a straggler")
    assert "longer for its DataLoader" in first.text


@pytest.mark.usefixtures("ranks")
def test_only_gradients_that_are_reduced_for_each_micro_batch_call_for_no_sync(folder):
    accumulating, plain = (
        flopsx.load(folder / f"{name}0.json").analysis.findings[0].text
        for name in ("accumulating", "late")
    )
    assert "reduced 3 times a step" in accumulating
    assert "no_sync" not in plain
