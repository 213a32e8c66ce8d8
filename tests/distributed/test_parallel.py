"""Real two-rank jobs, held against the same model in one process."""

import pytest

import flopsx
from flopsx.reports.formats import html
from flopsx.reports.table.view import View
from tests.distributed.launch import launch
from tests.distributed.stack import (
    BLOCK_PARAMS,
    DELAY,
    PARAMS,
    ROWS,
    STEPS,
    figures,
    in_one_process,
)
from tests.helpers import assert_consistent


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, launch("tests.distributed.parallel_job", folder=folder)


@pytest.fixture(scope="module")
def ranks(job):
    return lambda name: [flopsx.load(path) for path in sorted(job[0].glob(f"{name}.rank*.json"))]


def traffic(profile):
    """Calls and bytes a step."""
    assert {row.group_size for row in profile.collectives} == {2}
    return {
        (row.name, row.module, row.phase): (row.calls / STEPS, row.bytes / STEPS)
        for row in profile.collectives
    }


def waited(profile, module=...):
    return sum(row.wait_seconds for row in profile.collectives if module in (..., row.module))


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp1", "fsdp1_orig", "tensor", "pipeline"])
def test_the_merged_job_agrees_with_one_process(ranks, name):
    merged = flopsx.merge(ranks(name))
    expected = figures(in_one_process())
    if name == "tensor":
        # Both ranks run the layers that are not split, and the job pays for that.
        assert [row[:5] for row in figures(merged)] == [row[:5] for row in expected]
        assert figures(merged)[3:-1] == expected[3:-1]
        assert merged["head"].forward.macs == 2 * STEPS * ROWS * 8 * 8
    else:
        assert figures(merged) == expected
    assert merged.total.params == PARAMS
    assert merged.uncounted == ()
    assert_consistent(merged)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("ddp", [PARAMS] * 2),
        *((name, [PARAMS // 2] * 2) for name in ("fsdp2", "fsdp1", "fsdp1_orig")),
        ("tensor", [PARAMS - 2 * (8 * 32 + 16)] * 2),
    ],
)
def test_each_rank_has_the_logical_count_and_its_own(ranks, name, stored):
    assert [rank.total.params for rank in ranks(name)] == [PARAMS] * 2
    assert [rank.total.local_params for rank in ranks(name)] == stored
    assert [rank.rank[:2] for rank in ranks(name)] == [(0, 2), (1, 2)]
    assert [rank["blocks.0.up"].forward.macs for rank in ranks(name)] == [STEPS * ROWS * 128] * 2


@pytest.mark.parametrize("name", ["tied_fsdp1", "tied_fsdp2"])
def test_a_tied_weight_counts_once_under_fsdp(ranks, name):
    merged = flopsx.merge(ranks(name))
    assert (merged.total.params, merged["head"].params) == (PARAMS - 64, 64)
    assert sum(rank.total.local_params for rank in ranks(name)) == PARAMS - 64


def test_checkpoint_and_compile_wrappers_leave_no_names(ranks):
    assert figures(flopsx.merge(ranks("wrapped"))) == figures(in_one_process())


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp1", "fsdp1_orig", "tensor"])
def test_profiling_changes_no_loss_and_adds_no_collective(job, name):
    for found in job[1]:
        plain, profiled = found[name]
        assert plain == profiled
        assert plain[1] > 0


def test_one_rank_can_be_profiled_alone(ranks):
    (lonely,) = ranks("lonely")
    assert lonely.rank.number == 1
    with pytest.raises(ValueError, match="rank 0 of 2 is missing"):
        flopsx.merge([lonely])


def test_ddp_reduces_each_gradient_once(ranks):
    for rank in ranks("ddp"):
        reductions = {key: value for key, value in traffic(rank).items() if key[0] != "broadcast"}
        assert reductions == {("all_reduce", "embed", "backward"): (1, 4 * PARAMS)}


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1"])
def test_fsdp_gathers_and_scatters_under_the_module_that_it_shards(ranks, name):
    for rank in ranks(name):
        found = traffic(rank)
        for block in ("blocks.0", "blocks.1"):
            assert found["all_gather", block, "forward"] == (1, 4 * BLOCK_PARAMS)
            assert found["reduce_scatter", block, "backward"] == (1, 4 * BLOCK_PARAMS)
            assert found["all_gather", block, "backward"] == (1, 4 * BLOCK_PARAMS)  # prefetched
        rest = (1, 4 * (PARAMS - 2 * BLOCK_PARAMS))
        assert found["all_gather", "", "forward"] == found["reduce_scatter", "", "backward"] == rest
        assert len(found) == 8


def test_a_functional_collective_is_not_counted_again_as_the_one_within(ranks):
    for rank in ranks("tensor"):
        assert traffic(rank) == {
            ("all_reduce", f"blocks.{block}.{layer}", phase): (1, 4 * ROWS * 8)
            for block in (0, 1)
            for layer, phase in (("down", "forward"), ("up", "backward"))
        }


def test_pipeline_stages_send_and_receive_each_micro_batch(ranks):
    for number, rank in enumerate(ranks("pipeline")):
        assert (rank.rank.stages, rank.total.params) == ((number,), PARAMS // 2)
        assert {key[0]: value for key, value in traffic(rank).items()} == dict.fromkeys(
            ("send", "recv"), (2, 4 * ROWS * 8)
        )


def test_stages_with_the_same_names_are_not_taken_for_copies(ranks):
    merged = flopsx.merge(ranks("renumbered"))
    assert merged.total.params == 2 * BLOCK_PARAMS
    assert "share a name" in str(merged)


def test_each_kind_of_call_has_its_bytes_and_group(ranks):
    for rank, direction in zip(ranks("by_hand"), ("send", "recv"), strict=True):
        rows = {(row.module, row.name): row[3:6] for row in rank.collectives}
        assert rows == {
            (None, "barrier"): (2, 2, 0),
            ("start", "all_reduce"): (2, 1, 40),
            ("functional", "all_reduce"): (2, 1, 40),
            ("talk", "broadcast"): (2, 1, 40),
            ("talk", "all_gather"): (2, 1, 80),
            ("talk", "reduce_scatter"): (2, 1, 40),
            ("talk", "all_to_all"): (2, 1, 40),
            ("talk", direction): (2, 1, 12),
            ("talk", "barrier"): (2, 1, 0),
            ("alone", "all_reduce"): (1, 1, 40),
        }
        assert not [op for op in rank.ops if "c10d" in op.name]


def test_a_later_wait_goes_to_the_module_that_started_the_collective(ranks):
    early = ranks("by_hand")[0]
    for module in ("start", "functional"):
        assert waited(early, module) > early["finish"].forward.host_seconds
        assert early[module].forward.host_seconds >= waited(early, module) * 0.999


@pytest.mark.parametrize("name", ["slow_ddp", "slow_fsdp2", "slow_modules"])
def test_a_planted_straggler_is_found(ranks, name):
    prompt, slow = ranks(name)
    assert waited(prompt) > waited(slow)
    merged = flopsx.merge([slow, prompt])
    (straggler,) = merged.job.stragglers
    assert (straggler.rank, straggler.module) == (1, "blocks.1.up")
    spread = next(each for each in merged.job.spreads if each.module == "blocks.1.up")
    assert (spread.fastest.rank, spread.slowest.rank) == (0, 1)
    assert spread.slowest.seconds >= DELAY * 0.99  # a sleep is never shorter than asked
    for report in (" ".join(str(merged).split()), html.render(merged, View())):
        assert "Rank 1 is a straggler" in report
        assert "of it in blocks.1.up" in report


def test_reports_name_parameters_that_only_some_ranks_used(ranks):
    merged = flopsx.merge(ranks("branching"))
    assert merged.job.partly_used == (("b.weight", 32, (0,), (1,)),)
    assert [each.name for each in merged.unused_parameters] == ["idle.weight"]
    for report in (" ".join(str(merged).split()), html.render(merged, View())):
        assert "b.weight (32 elements), used on rank 0 but not on rank 1" in report


def test_job_mfu_is_against_the_peak_of_every_rank(ranks):
    merged = flopsx.merge(ranks("ddp")).with_peaks({"float32": 1e9})
    macs = in_one_process().total.all_phases.macs
    wall = max(rank.wall_seconds for rank in ranks("ddp"))
    assert merged.analysis.mfu == pytest.approx(2 * macs / (2 * 1e9 * wall))
