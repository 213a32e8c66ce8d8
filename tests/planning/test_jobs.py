import contextlib
import json
import re

import pytest
import torch
import transformers

import flopsx
from flopsx.cli.main import main
from flopsx.planning import configs
from flopsx.planning.request import Request
from flopsx.planning.runner import Runner
from tests.helpers import report_text
from tests.planning.jobs import CONFIGS, LLAMA_8B, planned

LLAMA = CONFIGS["llama"]
PARAMS = 2 * 1024 * 128 + 3 * (4 * 128 * 128 + 3 * 128 * 256 + 2 * 128) + 128
TRAIN = "--train --optimizer adamw"


def card_with(megabytes):
    """That many for tensors, beside a gigabyte and 5% for the runtime."""
    return f"--peaks 4090,memory={10**9 + int(megabytes * 1.05e6)}"


def test_llama_8b_does_not_train_on_a_4090(tmp_path, capsys):
    profile = planned(tmp_path, LLAMA_8B, "--train --seq 4096 --lora --peaks 4090")
    assert profile.analysis.fits is False
    assert profile.plan.sizing.remedies[0].startswith("--checkpoint")
    first, second = " ".join(capsys.readouterr().out.split()).split(". ")[:2]
    assert first.startswith("Plan: ")
    assert second.startswith("Does not fit on RTX 4090")


def test_a_token_takes_longer_than_reading_the_weights(tmp_path):
    profile = planned(tmp_path, LLAMA_8B, "--new-tokens 2 --peaks H100-SXM,memory=1G")
    token = profile.analysis.prediction.token
    reading = 2 * (8_030_261_248 - 128256 * 4096) / 3.35e12
    assert reading < token.low < token.seconds < 6 * reading
    assert "waiting for the host" in report_text(profile)


@pytest.mark.parametrize(
    ("options", "weights", "gradients", "state"),
    [
        (TRAIN, 4, 4, 8),
        (f"{TRAIN} --dtype bfloat16", 2, 2, 4),
        (f"{TRAIN} --dtype mixed", 4, 4, 8),
        ("--train --optimizer sgd", 4, 4, 0),
        (f"{TRAIN} --dtype bfloat16-master", 2, None, 12),
        (f"{TRAIN} --gpus 4 --shard zero1 --dtype bfloat16-master", 2, None, 3),
        (f"{TRAIN} --gpus 4 --shard zero1", 4, 4, 2),
        (f"{TRAIN} --gpus 4 --shard zero2 --dtype mixed", 2, None, 3),
    ],
)
def test_bytes_for_each_parameter(options, weights, gradients, state, tmp_path):
    profile = planned(tmp_path, LLAMA, options)
    assert profile.total.params == PARAMS
    assert profile.memory.by_kind["parameters"] == weights * PARAMS
    assert profile.memory.by_kind["optimizer"] == state * PARAMS + 4 * 30 * bool(state)
    assert gradients in (None, profile.total.memory.gradient_bytes / PARAMS)


def test_a_pass_alone_has_the_counts_of_measure(tmp_path):
    config = CONFIGS["gpt2"] | {"resid_pdrop": 0.1}
    profile = planned(tmp_path, config, "--train --batch 2 --seq 16")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(tmp_path))
        tokens = torch.zeros(2, 16, dtype=torch.long)
    inputs = {"input_ids": tokens, "labels": tokens}
    measured = flopsx.measure(model, kwargs=inputs, backward=True)
    # A job's backward() fills the loss's gradient, which measure() makes outside the profile.
    ((name, module, size),) = {
        (op.name, op.module, op.bytes) for op in set(profile.ops) ^ set(measured.ops)
    }
    assert (name, module, size) == ("aten::fill_", None, 4)


@pytest.mark.parametrize(("name", "new"), [("llama", 1), ("llama", 6), ("llama", 7), ("t5", 4)])
def test_generation_has_the_macs_of_generate(name, new, tmp_path):
    profile = planned(tmp_path, CONFIGS[name], f"--batch 2 --seq 10 --new-tokens {new}")
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = getattr(transformers, config.architectures[0])(config).eval()
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    prompt = torch.full((2, 10), 5)
    real = flopsx.measure(model, prompt, lengths, method="generate", warmup=0)
    assert profile.total.forward.macs == real.total.forward.macs
    assert sum(op.macs for op in profile.ops) == real.total.forward.macs
    assert profile["lm_head"].calls == new


@pytest.mark.parametrize(("window", "held"), [(None, 4 + 499), (64, 64)])
def test_the_cache_holds_keys_and_values_within_the_window(window, held, tmp_path):
    config = LLAMA | {"model_type": "mistral", "architectures": None, "num_key_value_heads": 2}
    options = "--batch 8 --seq 4 --new-tokens 500"
    profile = planned(tmp_path, config | {"sliding_window": window}, options)
    assert profile.plan.cache_bytes == 3 * 2 * 8 * 2 * held * 32 * 4
    assert "key-value cache" in report_text(profile)


@pytest.mark.parametrize("job", [TRAIN, f"{TRAIN} --checkpoint", "--new-tokens 8"])
@pytest.mark.parametrize("megabytes", [20, 333])
def test_the_largest_batch_fits_and_the_next_does_not(job, megabytes, tmp_path, monkeypatch):
    runs, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    largest = planned(tmp_path, LLAMA, f"{job} {card_with(megabytes)}").plan.sizing.largest_batch
    assert len(runs) <= 5
    peaks = [planned(tmp_path, LLAMA, f"{job} --batch {largest + n}").memory for n in (0, 1)]
    assert peaks[0].peak_bytes <= megabytes * 1e6 < peaks[1].peak_bytes


@pytest.mark.parametrize(
    ("job", "megabytes", "expected"),
    [
        (f"{TRAIN} --batch 8", 35, {"--batch", "--checkpoint", "--dtype"}),
        (f"{TRAIN} --seq 8", 10, {"--dtype", "--lora", "--optimizer"}),
        ("--new-tokens 2 --seq 2048 --dtype bfloat16", 4, {"--seq"}),
    ],
)
def test_each_remedy_makes_it_fit(job, megabytes, expected, tmp_path):
    profile = planned(tmp_path, LLAMA, f"{job} {card_with(megabytes)}")
    remedies = profile.plan.sizing.remedies
    assert profile.analysis.fits is False
    assert {each.split()[0] for each in remedies} == expected
    assert f"It would fit with {remedies[0]}" in report_text(profile)
    for remedy in remedies:
        assert planned(tmp_path, LLAMA, f"{job} {remedy}").memory.peak_bytes <= megabytes * 1e6


@pytest.mark.parametrize("start", ["", "--gpus 2", "--gpus 2 --shard fsdp"])
def test_the_fewest_gpus_are_suggested(start, tmp_path):
    # 2.8G parameters, with 8 bytes each, on a card of 12 GB.
    config, job = LLAMA_8B | {"num_hidden_layers": 8}, f"{TRAIN} --peaks 4090,memory=14G"
    remedies = planned(tmp_path, config, f"{job} {start}").plan.sizing.remedies
    gpus = int(re.match(r"--gpus (\d+)", remedies[-1])[1])
    request = Request(str(tmp_path), train=True, optimizer="adamw", shard="fsdp")
    runner = Runner(configs.source_of(request, lambda doing: contextlib.nullcontext()))
    tried = (runner.run(request._replace(gpus=n)) for n in (gpus // 2, gpus))
    assert [each.with_peaks("4090,memory=14G").analysis.fits for each in tried] == [False, True]


def test_a_saved_plan_is_judged_against_another_card(tmp_path):
    profile = planned(tmp_path, LLAMA, f"{TRAIN} --gpus 8 {card_with(1)}")
    assert "No batch fits. No option makes it fit" in report_text(profile)
    other = profile.with_peaks("B200")
    assert other.analysis.fits
    assert "batch fits" not in report_text(other)
    assert "Fits on B200" in report_text(other)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", "--optimizer adamw", "--optimizer applies to training: add --train"),
        ("llama", "--lora 4 --new-tokens 3", "--lora applies to training"),
        ("llama", "--gpus 2", "--gpus applies to training"),
        ("llama", "--train --new-tokens 3", "give one of them"),
        ("llama", "--train --shard fsdp", "add --gpus N"),
        ("llama", "--peaks H900", "no card is named 'H900'"),
        ("bert", "--new-tokens 3", "BertForMaskedLM generates no text"),
        ("resnet", "--train --checkpoint", "does not support it"),
    ],
)
def test_what_does_not_apply_is_refused(name, options, message, tmp_path, capsys):
    assert planned(tmp_path, CONFIGS[name], options) == 2
    assert message in capsys.readouterr().err


def test_experts_in_float32_are_planned_only_where_torch_can(tmp_path, capsys):
    found = planned(tmp_path, CONFIGS["mixtral"], "--dtype float32")
    rows = torch.empty(2, 16, 16, device="meta")
    try:
        torch._grouped_mm(rows, rows.mT)
    except RuntimeError:
        assert found == 2
        assert "Use --dtype bfloat16" in capsys.readouterr().err
    else:
        half = planned(tmp_path, CONFIGS["mixtral"], "--dtype bfloat16")
        assert found.total.forward.macs == half.total.forward.macs > 0
        assert found[""].param_bytes == 2 * half[""].param_bytes


def test_attention_stays_fused_where_a_model_makes_its_own_padding_mask(tmp_path):
    config = {"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1}
    names = {op.name for op in planned(tmp_path, config, TRAIN).ops}
    assert "aten::bmm" not in names
    assert any("scaled_dot_product" in name for name in names)


def test_a_model_that_reads_computed_values_is_refused(tmp_path, capsys):
    assert planned(tmp_path, {"model_type": "blt"}, TRAIN) == 2
    assert "on the meta device: the model cannot run there" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_is_read(encoding, tmp_path, capsys):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(LLAMA), encoding)
    assert main(["model", str(tmp_path), "-o", f"{tmp_path}/p.json"]) == 0
    assert flopsx.load(tmp_path / "p.json").total.params == PARAMS
    file.write_text('{\n"model_type": llama}', encoding)
    assert main(["model", str(file)]) == 2
    assert "line 2 column 15" in capsys.readouterr().err


def test_an_error_names_the_users_config_and_not_its_copy(tmp_path, capsys):
    assert planned(tmp_path, {"hidden_size": 8}) == 2
    assert f"Unrecognized model in {tmp_path}." in capsys.readouterr().err
