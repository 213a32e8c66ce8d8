"""Parallel layouts, and the search for them, against arithmetic."""

import contextlib
import json

import pytest
import torch
import transformers

from flopsx.planning.estimates import Estimator
from flopsx.planning.planner import runner_for
from flopsx.planning.request import Request
from flopsx.planning.strategies.pipeline import cuts_of
from tests.helpers import report_text
from tests.planning.jobs import CONFIGS, LLAMA_8B, planned

LLAMA = CONFIGS["llama"]
WIDE = LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 1024}
TRAIN = "--train --optimizer adamw"
HIDDEN = 128 * 128  # the elements of one sample's hidden state


def rows(profile, group, name):
    found = [row for row in profile.collectives if (row.group, row.name) == (group, name)]
    return sum(row.calls for row in found), sum(row.bytes for row in found)


def test_sequence_parallelism_divides_all_activations(tmp_path):
    job = f"{TRAIN} --dtype bfloat16-master"
    alone, split, plain = (
        planned(tmp_path, LLAMA, f"{job} {more}")
        for more in ("", "--tp 4", "--tp 4 --no-sequence-parallel")
    )
    kept = [each["model.layers.1"].memory.activation_bytes for each in (alone, split, plain)]
    assert kept[1] == pytest.approx(kept[0] / 4, abs=64)
    assert kept[2] > 1.5 * kept[1]
    assert split.total.forward.macs == alone.total.forward.macs / 4
    # Each of a block's two halves scatters once in each pass, and the head once.
    assert rows(split, "tensor", "reduce_scatter") == (13, 13 * 2 * HIDDEN)
    assert "4-way tensor and sequence parallelism" in report_text(split)


def test_checkpoints_keep_no_gathered_sequence(tmp_path):
    options = f"{TRAIN} --dtype bfloat16-master --tp 4 --checkpoint --seq 4096"
    few, many = (planned(tmp_path, LLAMA | {"num_hidden_layers": n}, options) for n in (2, 6))
    growth = [each.memory.by_kind["activations"] for each in (few, many)]
    assert growth[1] - growth[0] == 4 * 4096 * 128 * 2 / 4


@pytest.mark.parametrize("window", [None, 48])
def test_context_parallelism_divides_the_work_evenly(window, tmp_path):
    config = LLAMA | {"model_type": "mistral", "architectures": None, "num_key_value_heads": 2}
    split = planned(tmp_path, config | {"sliding_window": window}, f"{TRAIN} --cp 4")
    pairs = sum(min(position + 1, window or 128) for position in range(128))
    attention = [op for op in split.ops if op.family == "attention" and op.phase == "forward"]
    assert sum(op.macs - op.masked_macs for op in attention) == 3 * 2 * 128 * pairs / 4
    assert rows(split, "context", "reduce_scatter") == (6, 6 * 4 * HIDDEN / 2)
    assert {row.group_size for row in split.collectives if row.group == "data"} == {4}


def test_tensor_parallelism_divides_a_cache(tmp_path):
    alone, split = (planned(tmp_path, LLAMA, f"--new-tokens 9 {more}") for more in ("", "--tp 2"))
    assert split.plan.cache_bytes == alone.plan.cache_bytes / 2
    # Each of the 3 blocks has two. Newer releases of Transformers split the embedding too.
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1))
    sums = 6 + ("model.embed_tokens" in model._tp_plan)
    assert rows(split, "tensor", "all_reduce") == (9 * sums, sums * 4 * 128 * (128 + 8))
    assert split.with_peaks("H100 SXM").analysis.prediction.token.seconds > 0


@pytest.mark.parametrize(
    ("blocks", "head", "stages", "expected"),
    [
        (8, 0, 4, [2, 2, 2, 2]),
        (4, 0.7, 4, [1, 1, 1, 1]),
        (16, 4, 2, [10, 6]),
        (7, 0, 3, [2, 3, 2]),
        (4, 9, 3, [2, 2, 0]),
    ],
)
def test_the_head_counts_in_a_pipelines_balance(blocks, head, stages, expected):
    assert [len(cut.blocks) for cut in cuts_of([1] * blocks, head, stages, 8)] == expected


@pytest.mark.parametrize("passes", [1, 4, 32])
def test_bubbles_shrink_with_more_micro_batches(passes, tmp_path):
    options = f"--train --seq 8192 --pp 4 --accumulate {passes} --peaks H100-SXM"
    prediction = planned(tmp_path, WIDE, options).analysis.prediction
    # The last stage is a little slower, for its norm and its loss.
    assert 0 <= prediction.bubble - 3 / (passes + 3) + 0.001 < 0.06


def test_the_last_stage_is_fullest_with_a_large_vocabulary(tmp_path):
    config = LLAMA | {"vocab_size": 65536, "tie_word_embeddings": True}
    profile = planned(tmp_path, config, f"{TRAIN} --pp 2 --accumulate 2 --gpus 4 --tp 2")
    assert (profile.plan.fullest_stage, profile.plan.stages[1].blocks) == (1, 0)
    assert rows(profile, "pipeline", "all_reduce") == (2, 2 * 4 * 65536 * 128 / 2)
    assert "of stage 1, the fullest" in report_text(profile)


def test_tensor_parallelism_across_nodes_is_slow(tmp_path):
    config = WIDE | {"num_key_value_heads": 32}
    options = f"{TRAIN} --seq 8192 --batch 4 --peaks H100-SXM,network=50G"
    near, far = (planned(tmp_path, config, f"{options} --tp {n}").analysis for n in (8, 16))
    assert far.predicted_seconds > 2 * near.predicted_seconds


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", "--tp 3", "--tp 3 does not divide the model's 4 attention heads"),
        ("llama", "--tp 2 --gpus 3", "--gpus 3 is not a multiple of 2"),
        ("llama", "--pp 4", "--pp 4 is more than the model's 3 blocks"),
        ("llama", "--ep 2", "has no stacked experts"),
        ("llama", "--cp 3", "--cp 3 cannot split a sequence of 128 tokens"),
        ("llama", "--quantize int8", "add --lora"),
        ("llama", "--sequence-parallel", "add --tp N"),
        ("llama", "--gpus 4 --global-batch 6", "is not a multiple of the 4 samples"),
        ("llama", "--search --gpus 4", "--search needs --global-batch N and --peaks CARD"),
        ("llama", "--search --gpus 11 --global-batch 1 --peaks T4", "cannot be divided"),
        ("llama", "--search --gpus 2 --global-batch 2 --peaks T4 --dtype mixed", "for bfloat16"),
        ("llama", "--search --gpus 2 --global-batch 2 --peaks T4 --quantize", "add --lora"),
        ("llama", "--gpus 99999999", "at most 1,048,576"),
        ("mixtral", "--ep 3", "--ep 3 does not divide the model's 8 experts"),
        ("mixtral", "--ep 4 --gpus 6", "--ep 4 does not divide 6"),
        ("gpt2", "--tp 2", "comes with no tensor-parallel plan"),
        ("t5", "--pp 2", "both an encoder and a decoder"),
        ("vit", "--fused-loss", "predicts no tokens"),
        ("bert", "--cp 2", "has no plain causal attention"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(name, options, message, tmp_path, capsys):
    assert planned(tmp_path, CONFIGS[name], f"{TRAIN} {options}") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"shard": "zero2", "dtype": "mixed", "accumulate": 2},
        {"shard": "fsdp", "dtype": "mixed", "checkpoint": True, "batch": 2},
        {"tp": 2, "pp": 2, "accumulate": 8, "dtype": "bfloat16-master", "shard": "zero1"},
        {"cp": 2, "shard": "zero1", "compile": True},
    ],
)
def test_a_searchs_estimate_is_within_a_tenth_of_the_full_plan(layout, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 12}))
    request = Request(str(tmp_path), seq=4096, train=True, optimizer="adamw", gpus=8)
    runner, request = runner_for(request, contextlib.nullcontext), request._replace(**layout)
    estimate = Estimator(runner, request, "H100 SXM").estimate(request)
    full = runner.run(request).with_peaks("H100 SXM")
    assert estimate.step.seconds == pytest.approx(full.analysis.predicted_seconds, rel=0.1)
    assert estimate.peak_bytes == pytest.approx(full.memory.peak_bytes, rel=0.1)


def test_a_search_lists_options_that_fit_fastest_first(tmp_path):
    job = "--seq 2048 --gpus 4 --peaks H100-SXM,memory=7G"
    found = planned(tmp_path, WIDE, f"{job} --search --global-batch 8")
    layouts = found.plan.search.layouts
    assert 3 < len(layouts) < found.plan.search.tried
    assert [each.seconds for each in layouts] == sorted(each.seconds for each in layouts)
    assert found.analysis.predicted_seconds == layouts[0].seconds
    assert f"The fastest is {layouts[0].options}." in report_text(found)
    for each in (layouts[0], layouts[len(layouts) // 2], layouts[-1]):
        plan = planned(tmp_path, WIDE, f"{job} {each.options}")
        layout = plan.plan.layout
        assert plan.analysis.fits
        assert plan.plan.batch * layout.dp * layout.accumulate == 8


def test_a_search_keeps_given_options_and_tries_experts(tmp_path):
    job = "--search --gpus 4 --global-batch 4 --tp 1 --pp 1 --shard zero1 --peaks H100-SXM"
    options = [n.options for n in planned(tmp_path, CONFIGS["mixtral"], job).plan.search.layouts]
    assert len(options) == 6  # three sizes of expert groups, with and without checkpoints
    assert sum("--ep 4" in each for each in options) == 2


def test_a_search_says_that_nothing_fits(tmp_path):
    job = "--search --gpus 2 --global-batch 2 --peaks H100-SXM,memory=2G"
    found = planned(tmp_path, WIDE, job)
    assert (found.plan.search.layouts, found.analysis.fits) == ((), False)
    assert "This one is closest" in report_text(found)


def test_a_search_in_mixed_float16_needs_no_peak_for_bfloat16(tmp_path):
    job = "--search --gpus 2 --global-batch 2 --tp 1 --pp 1 --dtype mixed-float16 --peaks T4"
    assert any("fsdp" in n.options for n in planned(tmp_path, LLAMA, job).plan.search.layouts)


@pytest.mark.parametrize(("dtype", "width"), [("mixed", 4), ("bfloat16-master", 2)])
def test_frozen_shards_are_float32_only_in_mixed_precision(dtype, width, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 12}))
    request = Request(str(tmp_path), train=True, optimizer="adamw", lora=1, dtype=dtype)
    request = request._replace(gpus=2, shard="fsdp")
    runner = runner_for(request, contextlib.nullcontext)
    full, estimate = runner.run(request), Estimator(runner, request, "H200").estimate(request)
    frozen = (full.total.params - full.total.trainable_params) * width / 2
    # At the peak, the head and the embedding are gathered twice, and the first block once.
    gathered = 2 * (4 * 128256 * 4096 + full["model.layers.0"].params)
    assert full.memory.peak_bytes == pytest.approx(frozen + gathered, rel=0.01)
    assert estimate.peak_bytes == pytest.approx(full.memory.peak_bytes, rel=0.1)


def test_a_global_batch_without_training_is_refused_by_its_own_name(tmp_path, capsys):
    assert planned(tmp_path, LLAMA, "--global-batch 8") == 2
    assert "--global-batch applies to training" in capsys.readouterr().err
