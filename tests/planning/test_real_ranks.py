"""Plans against the same jobs on two gloo ranks, as Transformers and torch run them."""

from collections import Counter

import pytest

import flopsx
from tests.distributed.launch import launch
from tests.planning.jobs import planned

ranks_job = pytest.importorskip("tests.planning.ranks_job", exc_type=ImportError)

JOB = "--batch 2 --seq 128 --train --optimizer adamw"


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(ranks_job.__name__, folder=folder)

    def compare(name, options):
        real = [flopsx.load(folder / f"{name}.{rank}.json") for rank in (0, 1)]
        return planned(folder, ranks_job.JOBS[name], f"{JOB} {options}"), *real

    return compare


def sent(*profiles, figure="bytes", key=lambda row: row.name):
    found = Counter()
    for row in (row for profile in profiles for row in profile.collectives):
        found[key(row)] += getattr(row, figure)
    return found


def held(profile):
    """Gloo keeps some buffers of the step before, which NCCL does not."""
    return profile.memory.peak_bytes - profile.memory.by_kind["before"]


@pytest.mark.parametrize("name", ["tensor", "tied tensor"])
def test_tensor_parallelism(name, compared):
    plan, real, _ = compared(name, "--tp 2")
    for figure in ("calls", "bytes"):
        by = {"figure": figure, "key": lambda row: (row.name, row.phase)}
        assert sent(plan, **by) == sent(real, **by)
    assert held(plan) == pytest.approx(held(real), rel=0.001)
    for figure in ("params", "local_params"):
        assert getattr(plan.total, figure) == getattr(real.total, figure)
    assert plan.total.all_phases.macs == real.total.all_phases.macs


def test_expert_parallelism_with_fsdp(compared):
    plan, *ranks = compared("expert", "--ep 2 --shard fsdp")
    assert 2 * plan.total.forward.macs == sum(each.total.forward.macs for each in ranks)
    for real in ranks:
        assert plan.total.local_params == real.total.local_params
        assert sent(plan)["reduce_scatter"] == sent(real)["reduce_scatter"]
        # A real call counts the larger of what it sends and what it gets.
        assert sent(plan)["all_to_all"] == pytest.approx(sent(real)["all_to_all"], rel=0.1)
        assert held(plan) == pytest.approx(held(real), rel=0.03)


def test_a_pipeline_has_the_memory_of_its_fullest_stage(compared):
    plan, first, last = compared("pipeline", "--pp 2 --accumulate 4")
    assert [stage.blocks for stage in plan.plan.stages] == [2, 2]
    assert (plan.plan.fullest_stage, held(first) > held(last)) == (0, True)
    # Newer releases of torch free the outputs of the two micro-batches once they are sent.
    freed = 2 * 4 * 2 * 128 * 128 * hasattr(ranks_job.PipelineStage, "release_fwd_send_outputs")
    assert held(plan) - freed == pytest.approx(held(first), rel=0.001)
    assert plan.total.local_params == first.total.params
    assert sent(plan) == sent(first, last)
    assert plan.total.backward.macs == first.total.backward.macs + last.total.backward.macs


def test_accumulation_reduces_once(compared):
    plan, real, _ = compared("accumulation", "--gpus 2 --accumulate 4")
    assert sent(plan)["all_reduce"] == sent(real)["all_reduce"]
    assert plan.memory.peak_bytes == pytest.approx(real.memory.peak_bytes, rel=0.001)
    assert plan.total.all_phases.macs == real.total.all_phases.macs
    assert plan["lm_head"].calls == real["lm_head"].calls == 4


def test_zero1_shards_the_optimizer_state(compared):
    plan, real, _ = compared("zero1", "--gpus 2 --shard zero1")
    assert plan.memory.by_kind == pytest.approx(real.memory.by_kind, abs=4096)
    # torch's optimizer broadcasts the shards that Megatron and DeepSpeed gather.
    assert sent(plan)["all_gather"] == pytest.approx(sent(real)["broadcast"], abs=128)
