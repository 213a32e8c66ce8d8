"""The ops of FlashAttention 2 and 3, on stand-ins."""

import pytest
import torch

import flopsx
from flopsx.capture import formulas
from flopsx.capture.native import native
from tests.counting.libraries import FLASH, flash_op, integers, library_op, new, only_row
from tests.counting.masks import kept, offsets
from tests.helpers import Calls, macs, observe

FORWARD, PACKED = "flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward"
FORWARD_3 = "flash_attn_3::_flash_attn_forward"
PER_SCORE = 4 * (8 + 8)  # four query heads, and keys and values of width 8
KEY_BYTES = 2 * 2 * 8 * 2  # a key and its value, in two heads


def rows(name, **given):
    with flash_op(name) as call:
        return {op.phase: op for op in observe(lambda: call(**given)).ops}


def dense():
    return {"q": new(3, 5, 4, 8), "k": new(3, 7, 2, 8), "v": new(3, 7, 2, 8)}


def masked(pairs, **band):
    return sum(q * k - kept(q, k, at_end=True, **band) for q, k in pairs)


@pytest.mark.parametrize("name", [FORWARD, FORWARD_3])
@pytest.mark.parametrize(
    ("mask", "band"),
    [
        ({}, {}),
        ({"causal": True}, {"after": 0}),
        ({"causal": True, "window_size_left": 2}, {"before": 2, "after": 0}),
        ({"window_size_left": 1, "window_size_right": 3}, {"before": 1, "after": 3}),
    ],
)
def test_grouped_query_attention_with_a_mask(name, mask, band):
    op = rows(name, **dense(), **mask)["forward"]
    assert (op.family, op.dtype, op.accuracy) == ("attention", "bfloat16", "exact")
    assert op.macs == 3 * 5 * 7 * PER_SCORE
    assert op.masked_macs == masked([(5, 7)] * 3, **band) * PER_SCORE
    assert op.bytes == 2 * (3 * 5 * 4 * 8 * 2) + 3 * 7 * KEY_BYTES


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("flash_attn::_flash_attn_varlen_backward", "causal"),
        ("flash_attn_3::_flash_attn_backward", "is_causal"),
    ],
)
def test_packed_backward_forms_the_scores_again(name, flag):
    q, k = new(9, 4, 8), new(12, 2, 8)
    lengths = {"cu_seqlens_q": offsets([2, 7]), "cu_seqlens_k": offsets([5, 7])}
    gradients = {"dout": q, "out": q, "dq": q, "dk": k, "dv": k}
    found = rows(name, q=q, k=k, v=k, **lengths, **gradients, **{flag: True})
    scores, removed = 2 * 5 + 7 * 7, masked([(2, 5), (7, 7)], after=0)
    op, again = found["forward"], found["recompute"]
    assert (op.macs, op.masked_macs) == (2 * scores * PER_SCORE, 2 * removed * PER_SCORE)
    assert (again.macs, again.masked_macs) == (scores * 4 * 8, removed * 4 * 8)
    assert op.bytes == 4 * q.nbytes + 4 * k.nbytes + 2 * 3 * 4


def test_the_misspelled_lengths_of_the_backward_op_are_read():
    given = {"sequed_q": integers(1, 2, 5), "sequed_k": integers(7, 3, 0)}
    op = rows("flash_attn_3::_flash_attn_backward", **dense(), **given)["forward"]
    assert op.macs == 2 * (7 + 6) * PER_SCORE


@pytest.mark.parametrize(
    ("name", "table"), [(PACKED, "block_table"), ("_vllm_fa3_C::fwd", "page_table")]
)
def test_a_paged_cache_counts_and_reads_the_keys_in_use(name, table):
    q, cache, pages = new(4, 4, 8), new(100, 16, 2, 8), new(2, 3, dtype=torch.int32)
    lengths = {"cu_seqlens_q": offsets([1, 3]), "seqused_k": integers(40, 9)}
    lengths["cu_seqlens_k"] = integers(0, 0, 0)  # vLLM passes zeros
    op = rows(name, q=q, k=cache, v=cache, **lengths, **{table: pages})["forward"]
    assert (op.macs, op.accuracy) == ((40 + 3 * 9) * PER_SCORE, "exact")
    assert op.bytes == 2 * q.nbytes + 49 * KEY_BYTES + (3 + 3 + 2 + 6) * 4


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        ({}, [32, 32]),
        ({"seqused_k": integers(10, 4)}, [10, 4]),
        ({"seqused_k": integers(10, 4), "leftpad_k": integers(3, 0)}, [7, 4]),
        ({"seqused_k": integers(10, 4), "k_new": new(2, 3, 2, 8)}, [13, 7]),
        (
            {
                "seqused_k": integers(10, 4),
                "k_new": new(5, 2, 8),
                "cu_seqlens_k_new": offsets([1, 4]),
            },
            [11, 8],
        ),
        ({"page_table": new(2, 3, dtype=torch.int32)}, [96, 96]),
    ],
)
def test_the_keys_of_a_cache(given, keys):
    cache = new(6, 32, 2, 8)
    op = rows(FORWARD_3, q=new(2, 3, 4, 8), k=cache, v=cache, causal=True, **given)["forward"]
    assert (op.macs, op.accuracy) == (3 * sum(keys) * PER_SCORE, "exact")
    assert op.masked_macs == masked([(3, each) for each in keys], after=0) * PER_SCORE
    assert sum(keys) * KEY_BYTES < op.bytes < sum(keys) * KEY_BYTES + 1500


@pytest.mark.parametrize(("queries", "keys"), [(10, 10), (5, 11), (9, 6)])
@pytest.mark.parametrize("causal", [False, True])
def test_chunked_attention_masks_the_other_chunks(queries, keys, causal):
    position, key = torch.arange(queries)[:, None] + keys - queries, torch.arange(keys)
    seen = (position // 4 == key // 4) & ((key <= position) | (not causal))
    q, k = new(1, queries, 4, 8), new(1, keys, 2, 8)
    op = rows(FORWARD_3, q=q, k=k, v=k, causal=causal, attention_chunk=4)["forward"]
    assert op.masked_macs == int((~seen).sum()) * PER_SCORE


def test_latent_attention_has_a_second_query_and_fp8_keeps_its_dtype():
    q = new(1, 2, 4, 8, dtype=torch.float8_e4m3fn)
    op = rows(FORWARD_3, q=q, k=new(1, 5, 1, 8), v=new(1, 5, 1, 32), qv=new(1, 2, 4, 32))["forward"]
    assert (op.macs, op.dtype) == (4 * 2 * 5 * (8 + 32 + 32), "float8_e4m3fn")


def test_an_op_that_wraps_another_counts_once():
    with flash_op("flash_attn_3::fwd") as inner:
        around = lambda q, k, v, *_: inner(q=q, k=k, v=v)  # noqa: E731
        with flash_op(FORWARD_3, around) as outer:
            given = dense()
            profile = observe(lambda: (outer(**given), inner(**given)))
    assert sorted((op.name, op.calls, op.macs) for op in profile.ops) == [
        (name, 1, 3 * 5 * 7 * PER_SCORE) for name in (FORWARD_3, "flash_attn_3::fwd")
    ]


def test_arguments_are_found_by_name_in_any_order():
    schema = "(bool causal, Tensor? extra, Tensor v, int[] window_size, Tensor k, Tensor q) -> ()"
    op = only_row(FORWARD, schema, **dense(), window_size=[1, 0])
    assert op.macs == 3 * 5 * 7 * PER_SCORE
    assert op.masked_macs == masked([(5, 7)] * 3, before=1, after=0) * PER_SCORE


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "v"])
def test_a_schema_without_a_needed_argument_is_uncounted(name):
    schema = f"({FLASH[PACKED].replace(f' {name},', ' renamed,')}) -> ()"
    x, starts = new(9, 4, 8), offsets([9])
    given = {"q": x, "k": x, "v": x, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
    given["renamed"] = given.pop(name)
    op = only_row(PACKED, schema, **given)
    assert (op.accuracy, op.macs) == ("uncounted", 0)


def test_a_schema_without_a_causal_flag_has_an_unknown_mask():
    with library_op(FORWARD, "(Tensor q, Tensor k, Tensor v) -> ()") as call:
        profile = observe(lambda: call(**dense()))
    assert profile.total.forward.macs == 3 * 5 * 7 * PER_SCORE
    assert [each.kind for each in profile.caveats] == ["unknown mask"]


def test_an_unknown_layout_is_uncounted():
    x = new(9, 4, 8)
    assert rows(FORWARD, q=x, k=x, v=x)["forward"].accuracy == "uncounted"


def test_an_op_that_is_defined_just_before_it_runs_is_counted():
    flopsx.uninstall()  # an earlier test's tap would stay with the op's name
    given = dense()
    with flopsx.profile() as profiler, flash_op(FORWARD) as call:
        call(**given)
    profile = profiler.result()
    assert profile.total.forward.macs == 3 * 5 * 7 * PER_SCORE
    assert not profile.analysis.is_lower_bound


def test_a_users_formula_wins():
    with flash_op(FORWARD) as call:
        given = dense()
        try:
            flopsx.register_formula(FORWARD, lambda *_: 77)
            assert observe(lambda: call(**given)).total.forward.macs == 77
        finally:
            native.set_user_formula(FORWARD, False)
            del formulas._formulas[FORWARD]


def test_a_compiled_module_keeps_its_attention():
    with flash_op(FORWARD, key="CompositeExplicitAutograd"):
        op = torch.ops.flash_attn._flash_attn_forward
        model = Calls(
            lambda self, *inputs: self.attention(*inputs),
            attention=Calls(lambda _, q, k, v: op(q, k, v, 0.0, 1.0, True)),
        )
        compiled, inputs = torch.compile(model, fullgraph=True), list(dense().values())
        profile = observe(lambda: compiled(*inputs), model)
    torch.compiler.reset()
    assert profile["attention"].forward.macs == 3 * 5 * 7 * PER_SCORE
    assert not profile.analysis.is_lower_bound


@pytest.mark.parametrize("is_last", [False, True])
def test_a_compiled_function_has_its_backward_as_in_eager_mode(is_last):
    backward = "flash_attn::_flash_attn_backward"
    key = "CompositeExplicitAutograd"
    with flash_op(FORWARD, key=key), flash_op(backward, key=key):
        ops = torch.ops.flash_attn

        class Attention(torch.autograd.Function):
            @staticmethod
            def forward(context, q, k, v):
                out = ops._flash_attn_forward(q, k, v, 0.0, 1.0, True)
                context.save_for_backward(q, k, v, out)
                return out

            @staticmethod
            def backward(context, gradient):
                saved = context.saved_tensors
                results = [torch.empty_like(each) for each in saved[:3]]
                ops._flash_attn_backward(gradient, *saved, saved[3], *results, 0.0, 1.0, True)
                return tuple(results)

        model = Calls(
            lambda self, *inputs: self.after(self.attention(*inputs)),
            attention=Calls(lambda _, *inputs: Attention.apply(*inputs)),
            after=torch.nn.Identity() if is_last else torch.nn.Tanh(),
        )
        compiled = torch.compile(model, fullgraph=True)
        inputs = [each.requires_grad_() for each in dense().values()]
        profile = observe(lambda: compiled(*inputs).sum().backward(), model)
    torch.compiler.reset()
    forward = 3 * 5 * 7 * PER_SCORE
    assert macs(profile["attention"]) == (forward, 2 * forward, forward // 2)


@pytest.mark.parametrize(("uses_flash", "accuracy"), [(True, "exact"), (False, "uncounted")])
def test_vllms_attention_op_is_counted_by_the_op_within_it(uses_flash, accuracy):
    name, given = "vllm::unified_attention_with_output", dense()
    with flash_op("_vllm_fa3_C::fwd") as inner:

        def kernel(*_):
            if uses_flash:
                inner(**given)

        with library_op(name, "(Tensor query, Tensor! output, str layer_name) -> ()", kernel) as op:
            layer = Calls(lambda _: op())
            # Attention elsewhere in the model does not stand in for this layer's.
            model = Calls(lambda self: (self.layer(), inner(**given)), layer=layer)
            profile = observe(model, model)
    assert [op.accuracy for op in profile.ops if op.name == name] == [accuracy]
    assert profile["layer"].forward.macs == uses_flash * 3 * 5 * 7 * PER_SCORE
    assert profile.analysis.is_lower_bound is not uses_flash
