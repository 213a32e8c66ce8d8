import re

import pytest

import flopsx
from tests.deepspeed.reading import needs_deepspeed, summary_of, value_of
from tests.distributed.launch import launch
from tests.distributed.models import FAULTS, SOUND_BACKWARD_MACS, SOUND_MACS, SOUND_PARAMS

pytestmark = needs_deepspeed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("zero")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch("tests.distributed.zero_job", folder=folder)


@pytest.mark.parametrize(
    "case",
    [
        *("stage 0", "stage 2", "stage 3"),
        *("first step", "tensor backward", "evaluations", "strict and sound"),
    ],
)
def test_one_report_covers_both_micro_batches_of_one_step(ranks, case):
    for rank in ranks:
        assert rank[case]["figures"] == [SOUND_PARAMS, 2 * SOUND_MACS, 2 * SOUND_BACKWARD_MACS]
        assert rank[case]["unused"] == []
    assert [rank[case]["report"].count("Profile Summary") for rank in ranks] == [1, 0]
    summary = summary_of(ranks[0][case]["report"])
    assert summary["world size"] == summary["data parallel size"] == "2"
    assert summary["params per GPU"] == "178"
    assert summary["fwd MACs per micro-batch"] == "640 MACs"
    assert summary["bwd MACs per GPU"] == "1.54 KMACs"
    assert value_of(summary["bwd latency"]) > 0


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_training_is_bit_identical(ranks, stage):
    for rank in ranks:
        assert rank[f"stage {stage}"]["losses"] == rank[f"plain {stage}"]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_models_latency_lies_within_the_engines(ranks, stage):
    report = ranks[0][f"stage {stage}"]["report"]
    root = re.search(r"100% MACs, (.*?) = 100% latency", report)[1]
    assert 0 < value_of(root) <= value_of(summary_of(report)["fwd latency"])


def test_latencies_and_throughput_include_accumulation(ranks):
    summary = summary_of(ranks[0]["clock"]["report"])
    latencies = [summary[f"{part} latency"] for part in ("fwd", "bwd", "step", "iter")]
    assert latencies == ["2 s", "2 s", "2 s", "6 s"]
    assert summary["samples/second"] == "2.67"  # 4 samples, 2 micro-batches and 2 ranks in 6 s


def test_zero_3_counts_a_tied_weight_once(ranks):
    assert ranks[0]["tied"]["figures"][:2] == [64, 2 * 2 * 4 * 64]


def test_experts_on_other_ranks_count_for_the_whole_model(ranks):
    summary = summary_of(ranks[0]["experts"]["report"])
    assert summary["params per GPU"] == "80"  # a gate of 8 x 2, and one expert of 8 x 8
    assert summary["expert params of model"] == "128"
    assert summary["params of model"] == "144"


def test_the_config_chooses_the_policy(ranks):
    assert "idle.weight" in ranks[0]["default policy"]["report"]
    for rank in ranks:
        assert rank["default policy"]["unused"] == [[*fault, 0, 1] for fault in FAULTS]
        assert rank["ignore"]["unused"] == []
        assert rank["bare"].startswith("AssertionError")
        assert "idle.weight" not in rank["bare"]
        error, updates = rank["raise"]
        assert re.match(r"(?s)RuntimeError: flopsx.*idle\.weight.*ignore_unused_parameters", error)
        assert updates == 0
        assert re.match(r"(?s)RuntimeError: flopsx.*idle\.weight", rank["raise in a profile"])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_profile_names_unused_parameters_although_zero_clears_gradients(ranks, stage):
    for rank in ranks:
        assert rank[f"profile {stage}"] == [[[*fault, 0, 3] for fault in FAULTS], []]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.usefixtures("ranks")
def test_merged_ranks_agree_with_one_process(folder, stage):
    merged = flopsx.merge(folder.glob(f"zero{stage}.rank*.json"))
    batches = 2 * 3 * 2  # ranks, steps and micro-batches
    assert list(merged) == ["", "0", "1", "2"]
    assert merged.total.params == SOUND_PARAMS
    assert merged.total.local_params == (SOUND_PARAMS // 2 if stage == 3 else SOUND_PARAMS)
    assert merged.total.forward.macs == batches * SOUND_MACS
    assert merged.total.backward.macs == batches * SOUND_BACKWARD_MACS
    assert {row.group_size for row in merged.collectives} == {2}
    assert "all_gather" in {row.name for row in merged.collectives}
