"""Two layers, each with 4 query heads of 64, on 2 sequences with 256 keys."""

import re

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.compiled.h100 import card
from tests.compiled.h100.common import AUTOTUNE, attention, on_card, products_of, profiled, training
from tests.helpers import Calls, linear


def layer(key_heads, **options):
    def forward(self, x, memory):
        projected = self.q(x), self.k(memory), self.v(memory)
        heads = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in projected)
        return x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))

    attend = Calls(lambda _, *qkv: flex_attention(*qkv, enable_gqa=key_heads < 4, **options))
    keys = {name: linear(256, 64 * key_heads) for name in "kv"}
    return Calls(forward, q=linear(256, 256), **keys, attend=attend, out=linear(256, 256))


def attended(queries, key_heads, features, **compiling):
    options = {}
    if "mask" in features:
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, queries, 256, device="cpu")
        options["block_mask"] = card.to_card(mask)
    if "bias" in features:
        bias = nn.Parameter(card.tensor(queries, 256))
        options["score_mod"] = lambda score, b, h, q, k: score + bias[q, k]
    layers = {name: layer(key_heads, **options) for name in "ab"}
    model = on_card(Calls(lambda self, x, memory: self.b(self.a(x, memory), memory), **layers))
    x, memory = card.tensor(2, queries, 256, grad=True), card.tensor(2, 256, 256, grad=True)
    compiled = torch.compile(model, **compiling)
    profile = profiled(model, lambda: compiled(x, memory), trains=queries > 1)

    # Attention's MACs are in its templates, whose time is its own.
    rows = [op for op in profile.ops if op.macs and op.module.endswith("attend")]
    assert all(op.name.startswith("inductor::triton_tem") and op.calls == 1 for op in rows)
    assert all(op.family == "attention" for op in rows)
    assert all((op.seconds > 0) == (op.phase != "recompute") for op in rows)
    masks = [each.count for each in profile.caveats if each.kind == "unknown mask"]
    assert masks == ([2] if "mask" in features else [])
    return profile


def expected(queries, key_heads, of_linear, of_attention):
    parts = dict.fromkeys(("q", "out"), of_linear(2 * queries * 256 * 256))
    parts |= dict.fromkeys("kv", of_linear(2 * 256 * 256 * 64 * key_heads))
    parts["attend"] = of_attention(2 * 4 * queries * 256 * (64 + 64))
    return {f"{name}.{part}": macs for name in "ab" for part, macs in parts.items()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("key_heads", "features", "compiling"),
    [
        (2, ["mask", "bias"], {}),
        slow(4, [], {}),
        slow(4, ["mask"], {"mode": AUTOTUNE}),
        slow(4, ["mask"], {"dynamic": True}),
        slow(2, ["bias"], {"options": {"triton.native_matmul": True}}),
    ],
)
def test_training(key_heads, features, compiling):
    profile = attended(256, key_heads, features, **compiling)
    assert products_of(profile) == expected(256, key_heads, training, attention)


@pytest.mark.parametrize(("key_heads", "features"), [(4, []), slow(2, ["mask"])])
def test_decoding_where_the_keys_are_split_among_blocks(key_heads, features):
    profile = attended(1, key_heads, features)
    assert products_of(profile) == expected(1, key_heads, *[lambda macs: (macs, 0, 0)] * 2)
    # The kernels that join the blocks' results are attention's too, and not the next layer's.
    joining = {op.module for op in profile.ops if re.match("inductor::triton_(red|per)", op.name)}
    assert joining == {"a.attend", "b.attend"}
