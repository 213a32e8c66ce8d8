"""The Llama of Transformers: 2 layers of width 64, with 4 query heads and 2 key heads of 16."""

import pytest
import torch

from tests.compiled.common import fused
from tests.compiled.h100 import card
from tests.compiled.h100.common import (
    AUTOTUNE,
    attention,
    count_templates,
    macs_by_kernel,
    on_card,
    products_of,
    profiled,
    training,
)

transformers = pytest.importorskip("transformers")

WEIGHTS = {
    "self_attn.q_proj": 64 * 64,
    "self_attn.k_proj": 64 * 32,
    "self_attn.v_proj": 64 * 32,
    "self_attn.o_proj": 64 * 64,
    "mlp.gate_proj": 64 * 160,
    "mlp.up_proj": 64 * 160,
    "mlp.down_proj": 160 * 64,
}


def llama(**options):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 160, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, **options))


def expected(tokens, keys, of_linear, of_attention):
    found = {"lm_head": of_linear(tokens * 64 * 512)}
    for layer in ("model.layers.0", "model.layers.1"):
        found |= {f"{layer}.{name}": of_linear(tokens * size) for name, size in WEIGHTS.items()}
        found[f"{layer}.self_attn"] = of_attention(4 * tokens * keys * (16 + 16))
    return found


def inference(forward):
    return forward, 0, 0


def trained(model, **options):
    tokens, compiled = card.tensor(3, 24, dtype=torch.long), torch.compile(model, **options)
    return profiled(model, lambda: compiled(tokens, labels=tokens, use_cache=False).loss)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training(dynamic):
    profile = trained(on_card(llama()), dynamic=dynamic)
    assert products_of(profile) == expected(3 * 24, 24, training, attention)
    assert {(op.device, op.macs) for op in fused(profile) if "triton_" in op.name} == {("cuda", 0)}
    for name in ("model.layers.0.input_layernorm", "model.layers.1.mlp.act_fn", "model.norm"):
        node = profile[name]
        assert (node.calls, node.forward.flops > 0, node.backward.flops > 0) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2])
def test_each_template_has_its_own_product_under_autocast(monkeypatch, step):
    # Every operand is a cast here, so the weights that a template reads do not identify it.
    launched, choices = count_templates(monkeypatch), iter(range(1000))
    monkeypatch.setattr(card, "choose", lambda each: each[0 if next(choices) % step else -1])
    model = card.to_card(llama(attn_implementation="eager"))
    tokens, compiled = card.tensor(3, 24, dtype=torch.long), torch.compile(model, mode=AUTOTUNE)
    run = torch.autocast("cuda", torch.bfloat16)(compiled)
    profile = profiled(model, lambda: run(tokens, labels=tokens, use_cache=False).loss)
    assert products_of(profile) == expected(3 * 24, 24, training, training)
    assert len(launched) > 10
    assert {k: v for k, v in macs_by_kernel(profile).items() if "triton_tem" in k} == launched


@pytest.mark.parametrize(
    ("mode", "kernels"),
    [
        (AUTOTUNE, "sdpa"),
        pytest.param(AUTOTUNE, "eager", marks=pytest.mark.slow),
        pytest.param("default", "sdpa", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_decoding_one_token(mode, kernels):
    model = on_card(llama(attn_implementation=kernels))
    cache = transformers.DynamicCache(config=model.config)
    token = card.tensor(1, 1, dtype=torch.long)
    with card.memory:
        for layer in range(2):
            cache.update(card.tensor(1, 2, 40, 16), card.tensor(1, 2, 40, 16), layer)
    compiled = torch.compile(model, mode=mode)
    profile = profiled(model, lambda: compiled(token, past_key_values=cache), trains=False)
    assert products_of(profile) == expected(1, 41, inference, inference)
    # max-autotune writes a product with one row as a reduction, where the default calls cuBLAS.
    assert ("aten::mm" in macs_by_kernel(profile)) == (mode == "default")
