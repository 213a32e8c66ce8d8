"""Real architectures from small configs, with MACs worked out from their dimensions."""

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import assert_consistent, macs

transformers = pytest.importorskip("transformers")

LAYERS, WIDTH, MLP, VOCABULARY, TOKENS = 2, 32, 48, 100, 10
DECODER = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
}
PROJECTIONS = 3 * WIDTH * WIDTH  # keys and values are half as wide as queries
HEAD = WIDTH * VOCABULARY


def attention(queries, keys, width=WIDTH):
    return 2 * queries * keys * width


def language_inputs(length=TOKENS, device="cpu"):
    tokens = torch.arange(3, length + 3, device=device)[None]
    return {"input_ids": tokens, "labels": tokens}


def measure(model, args=(), kwargs=None, **options):
    profile = flopsx.measure(model, args, kwargs, **options)
    assert profile.uncounted == ()
    assert profile.total.params == sum(parameter.numel() for parameter in model.parameters())
    assert_consistent(profile)
    return profile


def rotary(profile):
    """Some releases of Transformers make the rotary angles with a matrix product."""
    return sum(node.forward.macs for node in profile.modules if node.name.endswith("rotary_emb"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_llama_with_lora_and_checkpointing(reentrant):
    peft = pytest.importorskip("peft")
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, use_cache=False))
    base.gradient_checkpointing_enable({"use_reentrant": reentrant})
    base.enable_input_require_grads()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
    profile = measure(model, kwargs=language_inputs(), backward=True)

    frozen, adapter = TOKENS * (PROJECTIONS + 3 * WIDTH * MLP), TOKENS * 2 * 2 * WIDTH
    scores = attention(TOKENS, TOKENS)
    forward = frozen + adapter + scores
    # Without re-entry the last product is not redone, as backward needs only its weight.
    redone = forward - (0 if reentrant else TOKENS * WIDTH * MLP) + scores // 2
    layer = profile["base_model.model.model.layers.1"]
    assert (layer.calls, macs(layer)) == (1, (forward, frozen + 2 * (adapter + scores), redone))
    assert profile.total.forward.macs - rotary(profile) == LAYERS * forward + TOKENS * HEAD
    assert (profile.total.trainable_params, profile.unused_parameters) == (LAYERS * 4 * WIDTH, ())


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_mixtral(experts):
    config = transformers.MixtralConfig(
        **DECODER, num_local_experts=4, num_experts_per_tok=2, experts_implementation=experts
    )
    profile = measure(transformers.MixtralForCausalLM(config), (), language_inputs(), backward=True)
    expert = 3 * WIDTH * MLP
    layer = TOKENS * (PROJECTIONS + 4 * WIDTH + 2 * expert) + attention(TOKENS, TOKENS)
    forward = LAYERS * layer + TOKENS * HEAD
    assert macs(profile.total)[:2] == (forward + rotary(profile), 2 * forward)
    assert profile.total.params - profile.total.active_params == LAYERS * 2 * expert


def test_bert():
    model = transformers.BertModel(transformers.BertConfig(**DECODER))
    profile = measure(model, input_shape=(1, TOKENS), backward=True)
    layer = TOKENS * (4 * WIDTH * WIDTH + 2 * WIDTH * MLP) + attention(TOKENS, TOKENS)
    forward = LAYERS * layer + WIDTH * WIDTH
    assert macs(profile.total)[:2] == (forward, 2 * forward)


def test_bert_large_without_its_weights():
    config = transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    with torch.device("meta"):
        model = transformers.BertForPreTraining(config)
    profile = measure(model, input_shape=(80, 128), warmup=0)
    assert profile["bert.encoder"].forward.macs == 3_156_800_962_560
    assert profile.total.params == 336_226_108


def test_whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": MLP}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        d_model=WIDTH,
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        max_source_positions=15,
    )
    inputs = {"input_features": torch.ones(1, 8, 30), "labels": language_inputs()["labels"]}
    profile = measure(
        transformers.WhisperForConditionalGeneration(config), (), inputs, backward=True
    )
    square, mlp, first = WIDTH * WIDTH, 2 * WIDTH * MLP, 30 * 3 * 8 * WIDTH
    encoder = first + 15 * (3 * square + 4 * square + mlp) + attention(15, 15)
    decoder = TOKENS * (6 * square + mlp + HEAD) + 15 * 2 * square + attention(TOKENS, TOKENS + 15)
    assert macs(profile.total)[:2] == (encoder + decoder, 2 * (encoder + decoder) - first)


def layer_by_layer(model, *inputs):
    """From hooks: each output of a convolution or linear layer takes one row of its weight."""
    counts = {}

    def count(module, args, output):
        counts[module] = output.numel() * module.weight[0].numel()

    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}
    handles = [module.register_forward_hook(count) for module in layers.values()]
    model(*inputs)
    for handle in handles:
        handle.remove()
    return {name: counts[module] for name, module in layers.items()}


def test_a_convolutional_net():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    model, x = transformers.ResNetForImageClassification(config), torch.ones(2, 3, 32, 32)
    expected = layer_by_layer(model, x)
    profile = measure(model, x, backward=True)
    assert {name: profile[name].forward.macs for name in expected} == expected
    total, first = sum(expected.values()), next(iter(expected.values()))
    assert macs(profile.total) == (total, 2 * total - first, 0)


def test_a_diffusion_unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=12,
    )
    inputs = (torch.ones(1, 4, 8, 8), 3, torch.ones(1, 5, 12))
    layers = sum(layer_by_layer(model, *inputs).values())
    profile = measure(model, inputs, backward=True)
    # The middle block has 4 by 4 positions, which attend to each other and to 5 text tokens.
    assert profile.total.forward.macs == layers + attention(16, 16 + 5, width=32)


def test_generate_shows_prefill_and_decode_apart():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)).eval()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    profile = measure(model, language_inputs()["input_ids"], options, method="generate")
    weights, angles = PROJECTIONS + 3 * WIDTH * MLP, rotary(profile) // (TOKENS + 3)
    prefill = LAYERS * (TOKENS * weights + attention(TOKENS, TOKENS)) + HEAD + TOKENS * angles
    decode = sum(LAYERS * (weights + attention(1, TOKENS + n)) + HEAD + angles for n in (1, 2, 3))
    assert (profile["prefill"].forward.macs, profile["decode"].forward.macs) == (prefill, decode)


def test_llama_3_70b_without_its_weights():
    from benchmarks.harness.large_model import llama_3_70b, training_step

    profile = training_step(llama_3_70b(), tokens=8192)
    weights = 80 * (2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672) + 8192 * 128256
    forward = 8192 * weights + 80 * attention(8192, 8192, width=8192)
    scores_again = 80 * attention(8192, 8192, width=8192) // 2  # as a GPU's fused kernel does
    assert profile.total.params == 70_553_706_496
    assert macs(profile.total) == (forward + rotary(profile), 2 * forward, scores_again)
    assert (profile.total.forward.host_seconds, profile.uncounted) == (None, ())
    assert len(str(profile).splitlines()) < 38  # with the tables' caption and the terms
