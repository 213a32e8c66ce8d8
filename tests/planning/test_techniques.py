"""Compiling, fused losses, quantization and ordinary configs."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, report_text
from tests.planning.jobs import CONFIGS, planned

LLAMA = CONFIGS["llama"] | {"dtype": "bfloat16"}
MIXTRAL = CONFIGS["mixtral"]
TRAIN = "--train --optimizer adamw"
LINEAR = 3 * (4 * 128 * 128 + 3 * 128 * 256)  # the weights in the blocks' linear layers
OTHERS = 2 * 1024 * 128 + 7 * 128


def built(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config)


def macs_of_generate(folder, seq, new):
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    prompt = torch.full((1, seq), 5)
    real = flopsx.measure(built(folder).eval(), prompt, lengths, method="generate", warmup=0)
    return real.total.forward.macs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_compiling_saves_what_inductor_saves(name, tmp_path):
    plan = planned(tmp_path, CONFIGS[name] | {"dtype": "bfloat16"}, f"{TRAIN} --batch 4 --compile")
    model, tokens = torch.compile(built(tmp_path)), torch.randint(3, 999, (4, 128))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with flopsx.profile(model, memory=True, skip=2) as profiler:
        for _ in range(3):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()

    def figures(profile):
        moved = sum(op.bytes for op in profile.ops if not op.macs and op.phase != "optimizer")
        return profile.total.memory.activation_bytes, profile.memory.peak_bytes, moved

    errors = [
        abs(a / b - 1) for a, b in zip(figures(plan), figures(profiler.result()), strict=True)
    ]
    assert all(error < most for error, most in zip(errors, (0.03, 0.1, 0.15), strict=True))


def test_a_compiled_block_keeps_only_what_products_read(tmp_path):
    eager, compiled = (planned(tmp_path, LLAMA, f"{TRAIN} {more}") for more in ("", "--compile"))
    # Two norms' outputs, the queries, keys and values, attention's output and its projection, the
    # block's output, and the MLP's three wide tensors. Each norm and head has a float for a token.
    expected = 128 * (2 * (8 * 128 + 3 * 256) + 4 * (2 + 4))
    assert compiled["model.layers.1"].memory.activation_bytes == pytest.approx(expected, rel=0.01)
    assert compiled.total.all_phases.macs == eager.total.all_phases.macs
    assert compiled.total.all_phases.bytes == sum(op.bytes for op in compiled.ops)


@pytest.mark.parametrize("more", ["", "--dtype mixed", "--lora 4", "--tp 2"])
def test_a_fused_loss_keeps_no_logits(more, tmp_path):
    config, job = LLAMA | {"vocab_size": 32768}, f"{TRAIN} --seq 2048 --batch 4 {more}"
    plain, fused = (planned(tmp_path, config, f"{job} {each}") for each in ("", "--fused-loss"))
    logits = 4 * 2048 * 32768
    assert fused.memory.peak_bytes < 2 * logits < 12 * logits < plain.memory.peak_bytes
    for phase in ("forward", "backward"):
        assert getattr(fused["lm_head"], phase).macs == getattr(plain["lm_head"], phase).macs


@pytest.mark.parametrize(
    ("options", "settings", "size"),
    [
        ("--quantize int8", None, 1),
        ("--quantize", None, 0.5 + 2.5 / 128),
        ("--quantize nf4 --train --lora 1 --dtype bfloat16-master", None, None),
        ("", {"quant_method": "gptq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32),
        ("", {"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64),
        ("", {"quant_method": "fp8"}, 1),
        ("", {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 1.6),
        ("", {"quant_method": "fp8", "ignore": ["re:.*model.layers.*mlp.*"]}, 1.6),
        ("", {"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "int"}}}}, 1),
    ],
)
def test_quantized_weights_take_their_bits_and_scales(options, settings, size, tmp_path):
    config = LLAMA | ({"quantization_config": settings} if settings else {})
    profile = planned(tmp_path, config, options)
    adapters = 0 if size else 2 * profile.total.trainable_params
    expected = LINEAR * (size or 0.5 + 1 / 64) + 2 * OTHERS + adapters
    assert profile.memory.by_kind["parameters"] == profile.total.param_bytes == expected
    assert "weights quantized to" in profile.plan.job


def test_a_quantized_layer_reads_fewer_bytes(tmp_path):
    layer = planned(tmp_path, LLAMA, "--seq 1 --quantize int8")["model.layers.0.mlp.up_proj"]
    assert layer.forward.bytes == 128 * 256 + 2 * (128 + 256)


def test_an_unknown_quantization_is_named_in_the_first_line(tmp_path):
    profile = planned(tmp_path, LLAMA | {"quantization_config": {"quant_method": "aqlm"}})
    assert "without the config's quantization" in profile.plan.job


def test_quantizing_and_splitting_are_offered_for_inference(tmp_path):
    config = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336}  # 1.5 GB
    sizing = planned(tmp_path, config, "--peaks H100-SXM,memory=2.3G").plan.sizing
    assert sizing.remedies == ("--quantize int8", "--gpus 2 --tp 2")


def test_lora_adapts_the_experts_and_the_router_as_peft_does(tmp_path):
    peft = pytest.importorskip("peft")
    plan = planned(tmp_path, MIXTRAL, f"{TRAIN} --lora 4")
    model = peft.get_peft_model(built(tmp_path), peft.LoraConfig(r=4, target_modules="all-linear"))
    assert plan.total.trainable_params == model.get_nb_trainable_parameters()[0]
    assert plan.unused_parameters == ()


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
        {"attn_implementation": "flash_attention_2"},
        {"attn_implementation": "kernels-community/flash-attn3"},
        {"attn_implementation": "flex_attention"},
    ],
)
@pytest.mark.parametrize("job", [f"{TRAIN} --checkpoint", "--new-tokens 3"])
def test_settings_that_change_no_arithmetic_change_no_macs(settings, job, tmp_path):
    plain, changed = (planned(tmp_path, LLAMA | each, job) for each in ({}, settings))
    assert changed.total.all_phases.macs == plain.total.all_phases.macs
    assert sum(op.masked_macs for op in changed.ops) == sum(op.masked_macs for op in plain.ops)


def test_flash_attention_2_is_slower_on_an_h100(tmp_path):
    job, flash = "--seq 65536 --peaks H100-SXM", {"attn_implementation": "flash_attention_2"}
    config = LLAMA | {"hidden_size": 1024, "num_attention_heads": 8}
    usual, older = (planned(tmp_path, config | each, job).analysis for each in ({}, flash))
    assert 1.5 < older.predicted_seconds / usual.predicted_seconds < 2


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_a_model_may_read_its_token_ids(name, tmp_path):
    config = CONFIGS["gpt2"] | {"pad_token_id": 0}
    if name == "bart":
        config = {"model_type": name, "architectures": ["BartForSequenceClassification"]}
        config |= {"encoder_layers": 1, "decoder_layers": 1}
    assert planned(tmp_path, config).total.forward.macs > 0


def test_only_sliding_layers_have_a_window(tmp_path):
    config = LLAMA | {"model_type": "gemma2", "architectures": None, "head_dim": 32}
    profile = planned(tmp_path, config | {"sliding_window": 16, "num_key_value_heads": 4})
    needed = [op.macs - op.masked_macs for op in profile.ops if op.family == "attention"]
    sliding, full = (sum(min(n + 1, window) for n in range(128)) for window in (16, 128))
    assert needed == [2 * 128 * pairs for pairs in (sliding, full, sliding)]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "rwkv", "vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2},
        {"model_type": "mamba", "vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2},
        {"model_type": "openai-gpt", "vocab_size": 99, "n_embd": 48, "n_layer": 1},
        LLAMA | {"model_type": "recurrent_gemma", "architectures": None, "lru_width": 128},
    ],
    ids=lambda config: config["model_type"],
)
def test_models_without_a_key_value_cache_generate(config, tmp_path):
    plan = planned(tmp_path, config, "--seq 8 --new-tokens 4")
    assert plan.total.forward.macs == pytest.approx(macs_of_generate(tmp_path, 8, 4), rel=0.002)


def test_a_config_with_a_vision_tower_generates_text(tmp_path):
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 1}
    config = {"model_type": "llava", "text_config": LLAMA, "vision_config": vision}
    profile = planned(tmp_path, config | {"image_token_index": 9}, "--new-tokens 2")
    assert profile["lm_head"].forward.macs == 2 * 128 * 1024
    assert "LlavaForConditionalGeneration" in report_text(profile)


def mlp(*more):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), *more)


ROWS = torch.ones(32, 64, device="meta")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_plan_from_python_follows_autocast(device, reentrant):
    def forward(self, x):
        x = x.detach().requires_grad_()
        return (
            self.mlp(x) if reentrant is None else checkpoint(self.mlp, x, use_reentrant=reentrant)
        )

    model = Calls(forward, mlp=mlp())
    with flopsx.profile(model) as profiler:
        with torch.autocast(device, torch.bfloat16):
            output = model(ROWS)
        output.sum().backward()
    assert {op.dtype for op in profiler.result().ops if op.macs} == {"bfloat16"}
    assert model(ROWS).dtype == torch.float32


def test_a_plan_from_python_has_a_gpus_dropout_and_optimizer():
    model = mlp(nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    with flopsx.profile(model, memory=True) as profiler:
        model(ROWS).sum().backward()
        optimizer.step()
    profile = profiler.result()
    assert profile["3"].memory.activation_bytes == 32 * 64
    assert "aten::_foreach_addcdiv_" in {op.name for op in profile.ops}


def test_a_compiled_model_on_the_meta_device_has_eager_counts():
    profile = flopsx.measure(torch.compile(mlp()), ROWS, backward=True)
    assert (profile.total.forward.macs, profile.total.backward.macs) == (2**20, 3 * 2**19)
    assert not any("backend" in note for note in profile.notes)


def test_autocast_on_the_meta_device_casts_the_other_16_bit_dtype():
    model = mlp().half()
    with flopsx.profile(model) as profiler, torch.autocast("cuda", torch.bfloat16):
        model(ROWS.half())
    assert {op.dtype for op in profiler.result().ops if op.macs} == {"bfloat16"}


def test_a_model_that_gets_its_weights_later_is_left_alone():
    model, graphs = mlp(nn.Dropout()), []
    with flopsx.profile(model):
        model.to_empty(device="cpu")
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(
            torch.ones(2, 64)
        )
        with torch.autocast("cpu"):
            assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert len(graphs) == 1
