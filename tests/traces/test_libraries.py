"""Other libraries' ops in a trace, which is read without those libraries."""

import pytest
import torch

from tests.counting.masks import kept
from tests.helpers import report_text
from tests.traces.written import Trace

BF16, FP8, INT = "c10::BFloat16", "c10::Float8_e4m3fn", "int"


def recorded(*arguments):
    """A tuple is a tensor's type and sizes, a list is a list of numbers, and None is blank."""
    found = []
    for each in arguments:
        if isinstance(each, tuple):
            found.append((each[1:], each[0], ""))
        elif each is None:
            found.append(([], "", ""))
        else:
            found.append(([], "ScalarList" if isinstance(each, list) else "Scalar", str(each)))
    names = "Input Dims", "Input type", "Concrete Inputs"
    return dict(zip(names, zip(*found, strict=True), strict=True))


def one_call(folder, name, *arguments):
    trace = Trace()
    trace.run(name, 0, 5, 10, args=recorded(*arguments))
    return trace.load(folder)


X, OUT, Q, K = (BF16, 6, 64), (BF16, 6, 32), (BF16, 3, 5, 4, 8), (BF16, 3, 7, 2, 8)
SCALE = "float", 1


@pytest.mark.parametrize(
    ("name", "arguments", "dtype", "moved"),
    [
        (
            "_C::cutlass_scaled_mm",
            (OUT, (FP8, 6, 64), (FP8, 64, 32), SCALE, SCALE, None),
            "float8_e4m3fn",
            384 + 384 + 2048 + 8,
        ),
        (
            "bitsandbytes::gemm_4bit",
            (X, ("unsigned char", 1024, 1), [32, 64], SCALE, 64, None, None, None, None, None),
            "bfloat16",
            768 + 1024 + 4 + 384,
        ),
        (
            "_C::marlin_gemm",
            (X, None, (INT, 4, 64), None, SCALE, None, None, None, (INT, 99), 7, 6, 32, 64, True),
            "bfloat16",
            768 + 1024 + 4 + 384,
        ),
        ("vllm::rocm_unquantized_gemm", (X, (BF16, 32, 64), None), "bfloat16", 768 + 4096 + 384),
    ],
)
def test_a_product(tmp_path, name, arguments, dtype, moved):
    profile = one_call(tmp_path, name, *arguments)
    (op,) = profile.ops
    assert (op.macs, op.dtype, op.bytes, op.family) == (6 * 64 * 32, dtype, moved, "product")
    assert not profile.analysis.is_lower_bound
    assert not torch._C._jit_get_schemas_for_operator(name)


def test_a_product_that_calls_one_of_torch_is_listed_under_that(tmp_path):
    trace = Trace()
    trace.op("vllm::rocm_unquantized_gemm", 0, 10, args=recorded(X, (BF16, 32, 64), None))
    trace.run("aten::mm", 2, 5, 10, [6, 64], [64, 32])
    assert [(op.name, op.macs) for op in trace.load(tmp_path).ops] == [("aten::mm", 6 * 64 * 32)]


def test_flash_attention_with_its_mask(tmp_path):
    arguments = Q, K, K, 0.0, 0.3, True, 2, -1, 0.0, None, False
    (op,) = one_call(tmp_path, "flash_attn::_flash_attn_forward", *arguments).ops
    removed = 35 - kept(5, 7, at_end=True, before=2, after=0)
    assert (op.macs, op.masked_macs, op.accuracy) == (3 * 35 * 64, 3 * removed * 64, "exact")


def test_arguments_that_fit_no_release_are_uncounted(tmp_path):
    profile = one_call(tmp_path, "_C::cutlass_scaled_mm", 3, OUT, X, X, SCALE, SCALE)
    assert [(op.accuracy, op.macs) for op in profile.ops] == [("uncounted", 0)]


def paged_attention(trace):
    q, cache, starts = (BF16, 4, 4, 8), (BF16, 10**6, 16, 2, 8), (INT, 3)
    tensors = q, cache, cache, q, starts, starts, (INT, 2), None, (INT, 2, 9), None
    numbers = 3, 40, 0.0, 0.3, False, True, -1, -1, 0.0, False, None
    trace.run("_vllm_fa2_C::varlen_fwd", 2, 5, 10, args=recorded(*tensors, *numbers))


def test_vllms_attention_without_its_lengths_is_an_upper_bound(tmp_path):
    trace = Trace()
    trace.op("vllm::unified_attention_with_output", 0, 10, [4, 4, 8])
    paged_attention(trace)
    profile = trace.load(tmp_path)
    (op,) = profile.ops
    assert (op.macs, op.accuracy) == (4 * 40 * 64, "upper bound")
    assert op.bytes == 2 * 256 + 2 * 40 * 64 + (3 + 3 + 2 + 18) * 4
    assert not profile.analysis.is_lower_bound
    assert "MFU at most" in report_text(profile)


def test_vllms_attention_is_uncounted_if_it_launches_its_own_kernel(tmp_path):
    profile = one_call(tmp_path, "vllm::unified_attention_with_output", Q, K, K, Q, None)
    assert [(op.accuracy, op.family) for op in profile.ops] == [("uncounted", "attention")]
    assert profile.analysis.is_lower_bound
