"""Causal masks, windows and packed sequences, against masks that are written out in full."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

from tests.counting.kernels import stand_in
from tests.counting.masks import kept, offsets
from tests.helpers import observe

HEADS, WIDTH = 2, 8
SIZES = [(7, 7), (3, 11), (11, 3), (1, 6), (6, 1)]
FLASH = ("_flash_attention_forward", "_flash_attention_backward")
EFFICIENT = ("_efficient_attention_forward", "_efficient_attention_backward")
CUDNN = ("_cudnn_attention_forward", "_cudnn_attention_backward")


def inputs(queries, keys, device="cpu"):
    query, key = (torch.empty(*shape, WIDTH, device=device) for shape in (queries, keys))
    return {"query": query, "key": key, "value": key}


def run(name, **given):
    with stand_in(name, device="cpu", key="CPU") as call:
        return observe(lambda: call(**given))


def check(kernels, scores, unmasked, **given):
    """Two products forward. Backward has four, and forms the scores again."""
    for name, products in zip(kernels, ([2], [1, 4]), strict=False):
        found = sorted((op.macs, op.masked_macs, op.accuracy) for op in run(name, **given).ops)
        each = [count * HEADS * WIDTH for count in products]
        assert found == [(n * scores, n * (scores - unmasked), "exact") for n in each], given


@pytest.mark.parametrize(
    "kind",
    [
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    ],
)
def test_each_kernel_anchors_a_causal_mask_in_its_own_corner(kind):
    kernels = (f"_scaled_dot_product_{kind}", f"_scaled_dot_product_{kind}_backward")
    for queries, keys in SIZES:
        unmasked = kept(queries, keys, at_end=kind == "flash_attention", after=0)
        given = inputs((3, HEADS, queries), (3, 1, keys))
        check(kernels, 3 * queries * keys, 3 * unmasked, is_causal=True, **given)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_windows(causal):
    for (queries, keys), (left, right) in itertools.product(
        SIZES, [(2, 0), (0, 0), (1, 2), (-1, 1), (2, None), (-1, -1), (50, 50)]
    ):
        before, after = (None if side == -1 else side for side in (left, right))
        unmasked = kept(queries, keys, at_end=True, before=before, after=0 if causal else after)
        given = inputs((1, queries, HEADS), (1, keys, HEADS))
        given |= {"window_size_left": left, "window_size_right": right, "is_causal": causal}
        check(FLASH, queries * keys, unmasked, **given)


@pytest.mark.parametrize("mask_type", [1, 2])
def test_the_efficient_kernels_window_includes_the_diagonal(mask_type):
    for (queries, keys), window in itertools.product(SIZES, [None, 0, 1, 3]):
        before = window - 1 if window else None
        unmasked = kept(queries, keys, at_end=mask_type == 2, before=before, after=0)
        given = inputs((1, queries, HEADS), (1, keys, HEADS))
        check(
            EFFICIENT,
            queries * keys,
            unmasked,
            custom_mask_type=mask_type,
            window_size=window,
            **given,
        )


@pytest.mark.parametrize("seed", range(4))
def test_packed_sequences(seed):
    generator = random.Random(seed)
    queries, keys = ([generator.randrange(9) for _ in range(6)] for _ in range(2))
    scores = sum(q * k for q, k in zip(queries, keys, strict=True))
    starts = offsets(queries), offsets(keys, torch.int64).repeat_interleave(2)[::2]

    def unmasked(**band):
        return sum(kept(q, k, after=0, **band) for q, k in zip(queries, keys, strict=True))

    given = inputs((sum(queries) + 3, HEADS), (sum(keys) + 3, HEADS))  # with padding at the end
    named = given | {"cum_seq_q": starts[0], "cum_seq_k": starts[1], "max_q": 8, "max_k": 8}
    check(FLASH, scores, scores, **named)
    check(
        FLASH, scores, unmasked(at_end=True, before=2), is_causal=True, window_size_left=2, **named
    )
    check(CUDNN, scores, unmasked(at_end=False), is_causal=True, **named)
    named = {name: tensor[None] for name, tensor in given.items()}
    named |= {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]}
    for kind in (1, 2):
        check(EFFICIENT, scores, unmasked(at_end=kind == 2), custom_mask_type=kind, **named)


@pytest.mark.skipif(
    "block_table" not in str(torch.ops.aten._flash_attention_forward.default._schema),
    reason="this torch's flash attention takes no paged cache",
)
def test_only_the_keys_in_use_of_a_paged_cache_are_counted_and_read():
    given = inputs((3, HEADS), (10, 16, HEADS)) | {"cum_seq_q": offsets([1, 2]), "max_k": 64}
    given["block_table"] = torch.zeros(2, 4, dtype=torch.int32)
    few, more = ({"seqused_k": torch.tensor([n, 20], dtype=torch.int32)} for n in (5, 6))
    check(FLASH[:1], 5 + 40, 5 + 39, is_causal=True, **given, **few)
    moved = [run(FLASH[0], **given, **used).total.forward.bytes for used in (few, more)]
    assert moved[1] - moved[0] == 2 * HEADS * WIDTH * 4


@pytest.mark.parametrize("starts", [[0, 9, 4], [0, 4, 99], [-1, 4, 10]])
def test_offsets_that_make_no_sense_give_an_upper_bound(starts):
    starts = torch.tensor(starts, dtype=torch.int32)
    given = inputs((10, HEADS), (10, HEADS))
    (op,) = run(FLASH[0], cum_seq_q=starts, cum_seq_k=starts, max_k=5, **given).ops
    assert (op.macs, op.accuracy) == (10 * 5 * 2 * HEADS * WIDTH, "upper bound")


def test_even_keys_do_not_show_what_a_mask_removes_from_uneven_queries():
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    given = inputs((6, HEADS), (10, HEADS), "meta") | {"cum_seq_q": starts, "cum_seq_k": starts}
    with stand_in(FLASH[0]) as call:
        even, uneven = (
            observe(lambda n=n: call(**given, max_q=n, max_k=5, is_causal=True)).ops[0]
            for n in (3, 5)
        )
    assert (even.masked_macs, even.accuracy) == (2 * 3 * 2 * HEADS * WIDTH, "exact")
    assert (uneven.macs, uneven.masked_macs, uneven.accuracy) == (even.macs, 0, "upper bound")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("keys", [[4, 9], [6]])
def test_nested_tensors(keys):
    query, key = (
        torch.nested.nested_tensor([torch.ones(HEADS, n, WIDTH) for n in lengths])
        for lengths in ([2, 5], keys)
    )
    pairs = list(zip([2, 5], itertools.cycle(keys)))
    with stand_in(
        "_scaled_dot_product_flash_attention", device="cpu", key="NestedTensorCPU"
    ) as call:
        (op,) = observe(lambda: call(query=query, key=key, value=key, is_causal=True)).ops
    assert op.macs == sum(q * k for q, k in pairs) * 2 * HEADS * WIDTH
    unmasked = sum(kept(q, k, at_end=True, after=0) for q, k in pairs)
    assert op.macs - op.masked_macs == unmasked * 2 * HEADS * WIDTH


def test_varlen_attn_is_counted_once_on_a_device_and_on_meta():
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def profile_on(device):
        x = torch.zeros(10, HEADS, WIDTH, device=device, requires_grad=True)
        starts = offsets([7, 3]).to(device)
        return observe(lambda: varlen.varlen_attn(x, x, x, starts, starts, 7, 7).sum().backward())

    results = [torch.zeros(10, HEADS, WIDTH) for _ in range(4)]
    with (
        stand_in(FLASH[0], results[0], device="cpu", key="CPU"),
        stand_in(FLASH[1], *results[1:], device="cpu", key="CPU"),
    ):
        real = profile_on("cpu")
    for profile, scores, accuracy in ((real, 58, "exact"), (profile_on("meta"), 70, "upper bound")):
        forward = scores * 2 * HEADS * WIDTH
        assert (profile.total.forward.macs, profile.total.backward.macs) == (forward, 2 * forward)
        assert ({op.accuracy for op in profile.ops if op.macs}, profile.uncounted) == (
            {accuracy},
            (),
        )


def unknown_masks(function):
    return [each.count for each in observe(function).caveats if each.kind == "unknown mask"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_mask_that_cannot_be_known_is_said(device):
    x = torch.ones(1, 2, 4, 8, device=device, requires_grad=True)
    mask = torch.ones(4, 4, dtype=torch.bool, device=device)
    assert unknown_masks(lambda: attention(x, x, x, mask).sum().backward()) == [1]
    assert unknown_masks(lambda: attention(x, x, x, is_causal=True)) == []
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert unknown_masks(lambda: attention(x, x, x, is_causal=True)) == [1]
        assert unknown_masks(lambda: attention(x, x, x)) == []


@torch.no_grad()
def test_the_mask_of_a_fused_layer_is_said():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.ones(1, 4, 8)
    assert unknown_masks(lambda: layer(x, torch.zeros(4, 4, dtype=torch.bool))) == [1]
    assert unknown_masks(lambda: layer(x)) == []
