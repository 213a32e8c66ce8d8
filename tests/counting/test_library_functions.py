"""The functions of Transformer Engine and FlashAttention 2 that bypass the dispatcher."""

import enum
import importlib
import sys

import pytest
import torch

import flopsx
from tests.counting.libraries import extension, flash_op, integers, new
from tests.counting.masks import kept, offsets
from tests.helpers import Calls, macs, observe

TE, FLASH = "transformer_engine_torch", "flash_attn_2_cuda"
MACS = 6 * 64 * 32
PER_SCORE = 4 * (8 + 8)  # four query heads, and keys and values of width 8
X, W, OUT = new(2, 3, 64), new(32, 64), new(2, 3, 32)
DType = enum.Enum("DType", "kFloat8E4M3 kFloat8E5M2 kFloat4E2M1")


def member(name):
    return enum.Enum("Kind", [f"NVTE_{name}"])(1)


class Quantized:
    """The storage of a quantized tensor, which is no tensor."""

    def __init__(self, *sizes, **fields):
        self.size = lambda: torch.Size(sizes)
        vars(self).update(fields)


def gemm_arguments(a=W, transposes_a=True, b=X, transposes_b=False, accumulate=False):
    middle = (None, None, None, None, None, False, None, False, new(4096), 4096)
    return a, transposes_a, b, transposes_b, *middle, accumulate, False


def returning(*results):
    return lambda *_, **__: list(results)


def rows(library, name, arguments, *results):
    with extension(library, **{name: returning(*results)}) as module:
        return {op.phase: op for op in observe(lambda: getattr(module, name)(*arguments)).ops}


def test_a_layers_products_go_to_its_phases_and_the_function_is_restored():
    def generic_gemm(a, transposes_a, b, transposes_b, *_, **__):
        a, b = a.flatten(0, -2), b.flatten(0, -2)
        return [(b.T if transposes_b else b) @ (a.T if transposes_a else a), None, None, None]

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return tex.generic_gemm(*gemm_arguments(weight, True, x), alpha=1.0)[0]

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            of_input = tex.generic_gemm(*gemm_arguments(weight, False, gradient))[0]
            return of_input, tex.generic_gemm(*gemm_arguments(x, False, gradient, True))[0]

    weight, x = torch.nn.Parameter(torch.randn(32, 64)), torch.randn(6, 64, requires_grad=True)
    layer = Calls(lambda self, x: Product.apply(x, self.weight), weight=weight)
    model = torch.nn.Sequential(layer)
    with extension(TE, generic_gemm=generic_gemm) as tex:
        profile = observe(lambda: model(x).sum().backward(), model)
        assert tex.generic_gemm is generic_gemm
    assert macs(profile["0"]) == macs(profile.total) == (MACS, 2 * MACS, 0)
    torch.testing.assert_close(weight.grad, x.detach().sum(0).expand(32, 64))
    (op,) = (op for op in profile.ops if op.macs and op.phase == "forward")
    assert (op.name, op.family, op.dtype) == (f"{TE}::generic_gemm", "product", "float32")
    assert (op.bytes, op.calls) == (4 * (6 * 64 + 32 * 64 + 6 * 32), 1)
    assert op.host_seconds > 0
    assert (profile.analysis.is_lower_bound, profile.notes) == (False, ())


FP4 = {"_fp4_dtype": DType.kFloat4E2M1}


@pytest.mark.parametrize(
    ("a", "b", "dtype", "moved"),
    [
        (
            Quantized(32, 64, _fp8_dtype=DType.kFloat8E4M3),
            Quantized(2, 3, 64, _fp8_dtype=DType.kFloat8E5M2),
            "float8_e5m2",
            2048 + 384,
        ),
        (
            Quantized(**FP4, _rowwise_data=None, _columnwise_data=new(64, 16)),
            Quantized(6, 64, **FP4),
            "float4_e2m1fn_x2",
            1024 + 192,
        ),
    ],
)
def test_quantized_operands_give_their_dtype_and_width(a, b, dtype, moved):
    op = rows(TE, "generic_gemm", gemm_arguments(a, True, b), OUT)["forward"]
    assert (op.macs, op.dtype, op.bytes) == (MACS, dtype, moved + 384)


def test_a_product_that_accumulates_reads_its_result():
    op = rows(TE, "generic_gemm", gemm_arguments(accumulate=True), OUT)["forward"]
    assert (op.flops, op.bytes) == (2 * MACS + 192, 768 + 4096 + 2 * 384)


def test_a_grouped_product_leaves_out_idle_experts():
    inputs = [new(4, 64), new(0, 64), new(2, 64)]
    arguments = [W] * 3, True, inputs, False, [OUT], None, [4, 0, 2], [new(0)] * 3
    op = rows(TE, "te_general_grouped_gemm", arguments)["forward"]
    assert (op.macs, op.dtype, op.bytes) == (MACS, "bfloat16", 768 + 2 * 4096 + 384)


def attention_arguments(layout, mask, q, k, lengths, window=(-1, -1), flags=(), backward=False):
    kinds = map(member, (layout, "BSHD", "NO_BIAS", mask, "VANILLA_SOFTMAX"))
    leading = 5, 7, *[True] * (not backward), 0.1, 0.0, True, *kinds, window, *flags
    tensors = q, k, k, *[q, q] * backward
    return *leading, *[False] * backward, *map(offsets, lengths), *tensors, q.dtype, None, None


@pytest.mark.parametrize(
    ("layout", "q", "k"),
    [
        ("BSHD_BSHD_BSHD", new(3, 5, 4, 8), new(3, 7, 2, 8)),
        ("SBHD_SB2HD", new(5, 3, 4, 8), new(7, 3, 2, 8)),
        ("SBHD_BSHD_BSHD", new(5, 3, 4, 8), new(3, 7, 2, 8)),
        ("BHSD_BHSD_BHSD", new(3, 4, 5, 8), new(3, 2, 7, 8)),
        ("THD_TH2D", new(15, 4, 8), new(21, 2, 8)),
    ],
)
@pytest.mark.parametrize(
    ("mask", "window", "flags", "band"),
    [
        ("CAUSAL_MASK", (-1, 0), (), {"at_end": False, "after": 0}),
        ("CAUSAL_BOTTOM_RIGHT_MASK", (2, 0), (), {"at_end": True, "before": 2, "after": 0}),
        ("NO_MASK", (1, 1), (True,), {"at_end": True, "before": 1, "after": 1}),
    ],
)
def test_fused_attention_in_each_layout(layout, q, k, mask, window, flags, band):
    given = layout, mask, q, k, ([5] * 3, [7] * 3), window, flags
    expected = [3 * 35 * PER_SCORE, 3 * (35 - kept(5, 7, **band)) * PER_SCORE]
    op = rows(TE, "fused_attn_fwd", attention_arguments(*given), q)["forward"]
    assert [op.family, op.dtype, op.macs, op.masked_macs] == ["attention", "bfloat16", *expected]
    found = rows(TE, "fused_attn_bwd", attention_arguments(*given, backward=True), q, k, k)
    assert [found["forward"].macs / 2, found["forward"].masked_macs / 2] == expected
    assert found["recompute"].macs == 3 * 35 * 4 * 8


@pytest.mark.parametrize("layout", ["SB3HD", "Paged_KV_SBHD_SBHD_SBHD"])
def test_padded_sequences_count_by_their_lengths(layout):
    q, k = new(5, 2, 4, 8), new(7, 2, 2, 8)
    arguments = attention_arguments(layout, "PADDING_MASK", q, k, ([5, 2], [7, 3]))
    op = rows(TE, "fused_attn_fwd", (*arguments, new(2, 1, dtype=torch.int32)), q)["forward"]
    assert (op.macs, op.accuracy) == ((35 + 6) * PER_SCORE, "exact")


@pytest.mark.parametrize("padding", [[], [None]], ids=["older", "newer"])
def test_decoding_appends_to_the_cache(padding):
    q, cache, appended = new(2, 1, 4, 8), new(2, 64, 2, 8), new(2, 1, 2, 8)
    tensors = q, cache, cache, appended, appended, integers(10, 4), *[None] * 6, *padding
    op = rows(FLASH, "fwd_kvcache", (*tensors, 0.1, True, 7, -1, 0.0, True, 0), q)["forward"]
    assert (op.macs, op.masked_macs) == (16 * PER_SCORE, 3 * PER_SCORE)
    assert op.bytes == 2 * q.nbytes + 4 * appended.nbytes + 16 * 64 + 8


def test_packed_attention_forward_and_backward():
    q, starts = new(9, 4, 8), offsets([2, 7])
    numbers = 7, 7, 0.0, 0.1, False, True, -1, -1, 0.0, False, None
    forward = rows(FLASH, "varlen_fwd", (q, q, q, None, starts, starts, *[None] * 4, *numbers), q)
    backward = rows(FLASH, "varlen_bwd", (*[q] * 9, starts, starts, None, *numbers, None), q, q, q)
    assert (forward["forward"].macs, forward["forward"].masked_macs) == (
        53 * PER_SCORE,
        22 * PER_SCORE,
    )
    assert (backward["forward"].macs, backward["forward"].bytes) == (
        106 * PER_SCORE,
        9 * q.nbytes + 24,
    )


def test_a_function_within_a_counted_op_counts_once():
    q = new(3, 5, 4, 8)
    with extension(FLASH, fwd=returning(q)) as module:
        kernel = lambda *_: module.fwd(q, q, q, None, None, 0.0, 0.1, False, -1, -1)[0]  # noqa: E731
        with flash_op("flash_attn::_flash_attn_forward", kernel) as call:
            profile = observe(lambda: (call(q=q, k=q, v=q), kernel()))
    assert [(op.calls, op.macs) for op in profile.ops] == [(1, 75 * PER_SCORE)] * 2


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("generic_gemm", (W,)),
        ("generic_gemm", gemm_arguments(b=new(6, 63))),
        ("generic_gemm", gemm_arguments(a=Quantized(-1, "x", _fp8_dtype=None))),
        ("fused_attn_fwd", (1, 2, X)),
        ("te_general_grouped_gemm_for_grouped_tensor", (W, True, X, False)),
    ],
)
def test_a_call_that_is_not_understood_runs_and_is_uncounted(name, arguments):
    with extension(TE, **{name: returning("result")}) as tex, flopsx.profile() as profiler:
        assert getattr(tex, name)(*arguments) == ["result"]
    assert [each.name for each in profiler.result().uncounted] == [f"{TE}::{name}"]


def test_the_functions_error_reaches_the_program_and_later_ops_are_counted():
    with extension(TE, generic_gemm=lambda *_: 1 / 0) as tex, flopsx.profile() as profiler:
        with pytest.raises(ZeroDivisionError):
            tex.generic_gemm(*gemm_arguments())
        X @ W.T
    assert profiler.result().total.forward.macs == MACS


def test_a_region_that_declares_the_cost_is_not_counted_twice():
    with extension(TE, generic_gemm=returning(OUT)) as tex, flopsx.profile() as profiler:
        layer = Calls(lambda _: tex.generic_gemm(*gemm_arguments()))
        with flopsx.region("declared", macs=1000), flopsx.region("inner"):
            layer()
        with flopsx.region("plain"):
            layer()
    profile = profiler.result()
    assert (profile["declared"].forward.macs, profile["plain"].forward.macs) == (1000, MACS)


def test_a_library_is_wrapped_when_the_program_imports_it(tmp_path, monkeypatch):
    package = tmp_path / "transformer_engine"
    package.mkdir()
    (package / "pytorch.py").write_text(
        "import sys, types\n"
        f"tex = sys.modules['{TE}'] = types.ModuleType('{TE}')\n"
        "original = tex.generic_gemm = lambda *args: []\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = gemm_arguments()
    try:
        with flopsx.profile() as profiler:
            assert not {TE, FLASH, "transformer_engine"} & set(sys.modules)
            library = importlib.import_module("transformer_engine.pytorch")
            library.tex.generic_gemm(*arguments)
    finally:
        for name in (TE, "transformer_engine", "transformer_engine.pytorch"):
            sys.modules.pop(name, None)
    assert profiler.result().total.forward.macs == MACS
    assert library.tex.generic_gemm is library.original


def test_a_library_that_appears_unnoticed_makes_a_lower_bound():
    profiler = flopsx.profile()
    profiler.start()
    with extension(TE, generic_gemm=returning(OUT)):
        profiler.stop()
    assert profiler.result().analysis.is_lower_bound


def test_a_call_from_compiled_code_is_counted():
    # A function of an extension breaks the graph, and so does this one.
    with extension(TE, generic_gemm=torch.compiler.disable(returning(OUT))) as tex:
        arguments = gemm_arguments()
        compiled = torch.compile(lambda x: tex.generic_gemm(*arguments)[0] + x, backend="eager")
        compiled(OUT)
        profile = observe(lambda: (compiled(OUT), compiled(OUT)))
    torch.compiler.reset()
    assert profile.total.forward.macs == 2 * MACS
