"""The ops of bitsandbytes and vLLM, on stand-ins. Each product is (6, 64) by (64, 32)."""

import pytest
import torch
from torch import float8_e4m3fn as fp8
from torch import float32, int8, int32, int64, uint8

from tests.counting.libraries import integers, library_op, new, only_row
from tests.helpers import observe

MACS = 6 * 64 * 32
X, OUT = new(6, 64), new(6, 32)  # 768 and 384 bytes
X8, W8 = new(6, 64, dtype=int8), new(32, 64, dtype=int8)
FOUR_BITS = {"A": X.view(2, 3, 64), "B": new(1024, 1, dtype=uint8), "shapeB": [32, 64]}
FOUR_BITS["absmax"] = new(32, dtype=float32)
SIZES = {"size_m": 6, "size_n": 32, "size_k": 64}
SCALED = "(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias) -> ()"

PRODUCTS = {
    "bitsandbytes::gemm_4bit": (
        "(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, "
        "Tensor? bias=None) -> Tensor",
        FOUR_BITS,
        ("bfloat16", 768 + 1024 + 128 + 384),
    ),
    "bitsandbytes::gemv_4bit.out": (
        "(Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize, "
        "Tensor! out) -> ()",
        FOUR_BITS | {"out": OUT},
        ("bfloat16", 768 + 1024 + 128 + 384),
    ),
    "bitsandbytes::int8_linear_matmul": (
        "(Tensor A, Tensor B) -> Tensor",
        {"A": X8, "B": W8},
        ("int8", 384 + 2048 + 384),
    ),
    "bitsandbytes::int8_mixed_scaled_mm": (
        "(Tensor A, Tensor CA, Tensor CB, Tensor SCA, Tensor SCB, Tensor? bias=None) -> Tensor",
        {"A": X, "CA": X8, "CB": W8},
        ("int8", 384 + 2048 + 384),
    ),
    "_C::cutlass_scaled_mm": (
        SCALED,
        {"out": OUT, "a": X8.view(fp8), "b": W8.view(fp8).T},
        ("float8_e4m3fn", 384 + 2048 + 384),
    ),
    "_C::cutlass_scaled_fp4_mm": (
        SCALED,
        {"out": OUT, "a": new(6, 32, dtype=uint8), "b": new(32, 32, dtype=uint8)},
        ("float4_e2m1fn_x2", 192 + 1024 + 384),
    ),
    "_C::marlin_gemm": (
        "(Tensor a, Tensor? c_or_none, Tensor b_q_weight, Tensor workspace, int b_type_id, "
        "SymInt size_m, SymInt size_n, SymInt size_k) -> Tensor",
        {"a": X, "c_or_none": OUT, "b_q_weight": new(4, 64, dtype=int32), "workspace": X, **SIZES},
        ("bfloat16", 768 + 1024 + 384),
    ),
    "_C::machete_mm": (
        "(Tensor A, Tensor B, int b_type) -> Tensor",
        {"A": X, "B": new(8, 32, dtype=int32)},
        ("bfloat16", 768 + 1024 + 384),
    ),
    "_C::gptq_gemm": (
        "(Tensor a, Tensor b_q_weight, Tensor b_gptq_qzeros, int bit) -> Tensor",
        {"a": X.half(), "b_q_weight": new(8, 32, dtype=int32)},
        ("float16", 768 + 1024 + 384),
    ),
    "_C::awq_gemm": (
        "(Tensor _in_feats, Tensor _kernel, Tensor _scaling_factors, Tensor _zeros) -> Tensor",
        {"_in_feats": X.half(), "_kernel": new(64, 4, dtype=int32)},
        ("float16", 768 + 1024 + 384),
    ),
    "vllm::rocm_unquantized_gemm": (
        "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
        {"x": X, "weight": new(32, 64)},
        ("bfloat16", 768 + 4096 + 384),
    ),
}


def row_of(name, schema, given):
    return only_row(name, schema, None if schema.endswith("()") else OUT, **given)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_quantized_product_has_the_macs_of_the_dense_one(name):
    schema, given, (dtype, moved) = PRODUCTS[name]
    op = row_of(name, schema, given)
    assert (op.family, op.accuracy) == ("product", "exact")
    assert (op.macs, op.dtype, op.bytes) == (MACS, dtype, moved)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("bitsandbytes::gemm_4bit", 1e9),
        ("bitsandbytes::int8_mixed_scaled_mm", 3e9),
        ("_C::cutlass_scaled_mm", 2e9),
        ("_C::cutlass_scaled_fp4_mm", 4e9),
    ],
)
def test_a_product_is_held_against_the_peak_of_the_dtype_that_it_computes_in(name, peak):
    schema, given, _ = PRODUCTS[name]
    with library_op(name, schema, lambda *_: None if schema.endswith("()") else OUT) as call:
        profile = observe(lambda: call(**given)).with_peaks("bf16=1G,fp8=2G,int8=3G,fp4=4G")
    assert profile.analysis.mfu * profile.wall_seconds == pytest.approx(2 * MACS / peak)


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        ("(Tensor out, Tensor x, Tensor b) -> ()", {"out": OUT, "x": X8, "b": W8}),
        ("(int out, Tensor a, Tensor b) -> ()", {"out": 3, "a": X8, "b": W8}),
    ],
)
def test_another_op_of_the_same_name_is_uncounted(schema, given):
    op = row_of("_C::cutlass_scaled_mm", schema, given)
    assert (op.accuracy, op.macs) == ("uncounted", 0)


CACHE = new(1000, 16, 2, 8, dtype=uint8)
OTHERS = {
    "_C::rms_norm": (
        "(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()",
        {"result": X, "input": X, "weight": new(64)},
        ("normalization", 4 * 384, 2 * 768 + 128),
    ),
    "_C::fused_add_rms_norm": (
        "(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()",
        {"input": X, "residual": X, "weight": new(64)},
        ("normalization", 5 * 384, 4 * 768 + 128),
    ),
    "_C::silu_and_mul": (
        "(Tensor! result, Tensor input) -> ()",
        {"result": OUT, "input": X},
        ("pointwise", 5 * 192, 768 + 384),
    ),
    "_C::static_scaled_fp8_quant": (
        "(Tensor! result, Tensor input, Tensor scale) -> ()",
        {"result": X8.view(fp8), "input": X},
        ("pointwise", 2 * 384, 768 + 384),
    ),
    # Six tokens of 4 + 2 heads, of which half of each is rotated.
    "_C::rotary_embedding": (
        "(Tensor positions, Tensor! query, Tensor!? key, int head_size, "
        "Tensor cos_sin_cache) -> ()",
        {"positions": new(6, dtype=int64), "query": X, "key": OUT, "head_size": 16}
        | {"cos_sin_cache": new(4096, 8)},
        ("pointwise", 3 * 36 * 8, 2 * 36 * 8 * 2 + 48 + 6 * 8 * 2),
    ),
    # Five of the six tokens have a slot.
    "_C_cache_ops::reshape_and_cache_flash": (
        "(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, "
        "str kv_cache_dtype) -> ()",
        {"key": new(6, 2, 8), "value": new(6, 2, 8), "key_cache": CACHE, "value_cache": CACHE}
        | {"slot_mapping": new(5, dtype=int64)},
        ("indexing", 0, 5 * 32 * (2 + 1) + 40),
    ),
    "bitsandbytes::dequantize_4bit": (
        "(Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape) -> Tensor",
        {"A": new(96, 1, dtype=uint8), "shape": [6, 32]},
        ("pointwise", 2 * 192, 96 + 384),
    ),
    "bitsandbytes::optimizer_update_32bit": (
        "(str optimizer_name, Tensor(a!) g, Tensor(b!) p, Tensor(c!) state1, Tensor(d!)? state2, "
        "float weight_decay) -> ()",
        {"optimizer_name": "adam", "g": X, "p": X, "state1": X.float(), "state2": X.float()},
        ("optimizer", 13 * 384, 3 * 768 + 4 * 1536),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_ops_of_a_step(name):
    schema, given, expected = OTHERS[name]
    op = row_of(name, schema, given)
    assert (op.accuracy, op.macs, op.family, op.flops, op.bytes) == ("exact", 0, *expected)


def test_paged_attention_counts_the_keys_of_each_sequence():
    schema = (
        "(Tensor! out, Tensor! tmp_out, Tensor query, Tensor key_cache, Tensor value_cache, "
        "Tensor seq_lens, int block_size, int max_seq_len, str kv_cache_dtype) -> ()"
    )
    q, cache = new(2, 4, 8), new(100, 2, 8, 16)
    given = {"out": q, "tmp_out": cache, "query": q, "key_cache": cache, "value_cache": cache}
    given |= {"seq_lens": integers(40, 9), "block_size": 16, "max_seq_len": 40}
    op = row_of("_C::paged_attention_v2", schema, given)
    assert (op.family, op.macs, op.accuracy) == ("attention", 4 * 49 * 16, "exact")
    assert op.bytes == 2 * q.nbytes + 8 + 49 * 2 * 2 * 8 * 2


EXPERTS = (
    "(Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_ids, bool use_fp8_w8a8=False, "
    "Tensor? expert_map=None) -> ()"
)


@pytest.mark.parametrize(
    ("weights", "per_byte", "more", "expected"),
    [
        (torch.bfloat16, 0.5, {}, (6, 3, "bfloat16")),
        (uint8, 2, {}, (6, 3, "bfloat16")),
        (fp8, 1, {"use_fp8_w8a8": True}, (6, 3, "float8_e4m3fn")),
        (uint8, 2, {"expert_map": integers(-1, 0, -1, 1, -1, -1, -1, -1)}, (4, 2, "bfloat16")),
    ],
)
def test_fused_experts_count_the_rows_and_weights_that_are_chosen(
    weights, per_byte, more, expected
):
    packed = max(1, per_byte)
    w1, w2 = new(8, 2 * 16, 64 // packed, dtype=weights), new(8, 64, 16 // packed, dtype=weights)
    given = {"hidden_states": new(3, 64), "w1": w1, "w2": w2}
    given["topk_ids"] = integers([0, 1], [1, 3], [0, 3])
    op = row_of("vllm::fused_experts", EXPERTS, given | more)
    rows, experts, dtype = expected
    assert (op.macs, op.dtype, op.accuracy) == (rows * 3 * 64 * 16, dtype, "exact")
    small = 384 + 24 + 32 * ("expert_map" in more)
    assert op.bytes == small + experts * 3 * 64 * 16 / per_byte


def test_sorted_rows_leave_out_padding_and_other_devices_experts():
    schema = (
        "(Tensor! a, Tensor! b_q_weight, Tensor! b_scales, Tensor sorted_token_ids, "
        "Tensor! expert_ids, Tensor! num_tokens_past_padded, int moe_block_size, int top_k, "
        "int size_m, int size_n, int size_k) -> ()"
    )
    given = {"a": new(3, 64), "b_q_weight": new(8, 4, 64, dtype=int32), **SIZES, "size_m": 3}
    given["sorted_token_ids"] = integers(0, 4, 6, 6, 1, 6, 6, 6, 2, 3, 5, 6, 0, 0, 0, 0)
    given |= {"expert_ids": integers(0, -1, 5, 7), "num_tokens_past_padded": integers(12)}
    op = row_of("_moe_C::moe_wna16_marlin_gemm", schema, given | {"moe_block_size": 4, "top_k": 2})
    assert (op.macs, op.bytes) == (5 * 64 * 32, 384 + 2 * 1024 + (16 + 4 + 1) * 4)


def test_a_grouped_product_has_the_sizes_of_its_problems():
    schema = "(Tensor! out_tensors, Tensor a_tensors, Tensor b_tensors, Tensor problem_sizes) -> ()"
    given = {"out_tensors": OUT, "a_tensors": X8.view(fp8), "b_tensors": new(3, 32, 64, dtype=fp8)}
    given["problem_sizes"] = integers([32, 4, 64], [32, 0, 64], [32, 1, 64])
    op = row_of("_C::cutlass_moe_mm", schema, given)
    assert (op.macs, op.dtype) == (5 * 64 * 32, "float8_e4m3fn")
    assert op.bytes == 384 + 384 + 2 * 2048 + 36


def test_a_librarys_all_reduce_is_communication_and_no_uncounted_work():
    with library_op("vllm::all_reduce", "(Tensor tensor, str group_name) -> ()") as call:
        profile = observe(lambda: call(tensor=X))
    assert [(op.family, op.accuracy) for op in profile.ops] == [("communication", "exact")]
    assert not profile.analysis.is_lower_bound
