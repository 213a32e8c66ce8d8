"""Names the recorded arguments of other libraries' ops, since a trace has only their order.

The library need not be installed, and an installed one may be another release than the trace's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flopsx.traces.reading.operands import Operand, Tensor, Unknown

_Arguments = dict[str, Any]


class _Op(NamedTuple):
    # The leading arguments of each release. A name is a tensor, "name?" may be None, "#name" is a
    # number or a list of numbers, which may be None, and "$name" is a string.
    signatures: Sequence[str]
    results: Callable[[_Arguments], list[Operand]] = lambda _: []
    may_delegate: bool = False  # it either calls an op that is counted, or launches a kernel itself


class LibraryCall(NamedTuple):
    names: str  # as `cost_by_rule()` takes them
    arguments: list[Operand]
    results: list[Operand]


def _like(name: str, columns: Callable[[_Arguments], int] | None = None) -> Any:
    """The result is like an argument, perhaps with another last size. It has at least 16 bits."""

    def results(given: _Arguments) -> list[Operand]:
        dtype, sizes, _ = given[name]
        last = columns(given) if columns else sizes[-1]
        return [Tensor(dtype if dtype.startswith(_WIDE) else "bfloat16", (*sizes[:-1], last))]

    return results


def _size(name: str, dimension: int, per_element: int = 1) -> Callable[[_Arguments], int]:
    return lambda given: given[name].sizes[dimension] * per_element


_WIDE = ("float16", "float32", "bfloat16")
_BY_CODE = {5: "float16", 6: "float32", 15: "bfloat16"}
_ATTENDED = _like("q", _size("v", -1))
_MASK = "#causal #window_size_left #window_size_right"
_OFFSETS = "cu_seqlens_q cu_seqlens_k #max_seqlen_q #max_seqlen_k"
_GRADIENTS = "dout q k v out softmax_lse"
_LENGTHS = "cu_seqlens_q? cu_seqlens_k? seqused_q? seqused_k? #max_seqlen_q #max_seqlen_k"
_FORWARD_3 = (
    "q k v k_new? v_new? q_v? out? cu_seqlens_q? cu_seqlens_k? cu_seqlens_k_new? seqused_q? "
    "seqused_k? #max_seqlen_q #max_seqlen_k page_table? kv_batch_idx? leftpad_k? rotary_cos? "
    f"rotary_sin? seqlens_rotary? q_descale? k_descale? v_descale? #softmax_scale {_MASK}"
)
_CACHES = "query key_cache value_cache #heads #scale block_tables seq_lens #block_size #max_seq_len"
_SIZES = "#type #size_m #size_n #size_k"
_MARLIN = [
    f"a c_or_none? b_q_weight b_bias_or_none? b_scales {optional} workspace {_SIZES}"
    for optional in ("s? z?", "a_scales? s? z?", "s? z? g? p?", "a_scales? s? z? g? p?")
]
_OLD_MARLIN = [
    f"a c_or_none? b_q_weight b_scales s? z? g? p? workspace {_SIZES}",
    f"a b_q_weight b_scales z g p workspace {_SIZES}",
]
_BY_SHAPE = _like("A", lambda given: given["shapeB"][0])

_BY_NAMES = {
    "flash_attn::_flash_attn_forward": _Op([f"q k v #dropout #scale {_MASK}"], _ATTENDED),
    "flash_attn::_flash_attn_varlen_forward": _Op(
        [
            f"q k v {_OFFSETS} #dropout #scale {_MASK} #softcap alibi_slopes? #return_softmax "
            "block_table? leftpad_k? seqused_k?"
        ],
        _ATTENDED,
    ),
    "flash_attn::_flash_attn_backward": _Op([f"{_GRADIENTS} dq? dk? dv? #dropout #scale {_MASK}"]),
    "flash_attn::_flash_attn_varlen_backward": _Op(
        [f"{_GRADIENTS} dq? dk? dv? {_OFFSETS} #dropout #scale {_MASK}"]
    ),
    "flash_attn_3::_flash_attn_forward flash_attn_3::fwd": _Op(
        [f"{_FORWARD_3} #attention_chunk"], _ATTENDED
    ),
    "flash_attn_3::_flash_attn_backward": _Op(
        [f"{_GRADIENTS} {_LENGTHS} dq? dk? dv? #scale {_MASK}"]
    ),
    "flash_attn_3::bwd": _Op([f"{_GRADIENTS} dq? dk? dv? {_LENGTHS} #scale {_MASK}"]),
    "_vllm_fa3_C::fwd": _Op([_FORWARD_3], _ATTENDED),
    "_vllm_fa2_C::varlen_fwd": _Op(
        [
            "q k v out? cu_seqlens_q cu_seqlens_k seqused_k? leftpad_k? block_table? alibi_slopes? "
            f"#max_seqlen_q #max_seqlen_k #dropout #scale #zero_tensors {_MASK}"
        ],
        _ATTENDED,
    ),
    "bitsandbytes::gemm_4bit": _Op(
        ["A B #shapeB absmax #blocksize $type bias? absmax_8bit? code? offset?"], _BY_SHAPE
    ),
    "bitsandbytes::gemv_4bit": _Op(["A B #shapeB absmax code"], _BY_SHAPE),
    "bitsandbytes::int8_linear_matmul": _Op(
        ["A B"], lambda given: [Tensor("int32", (*given["A"].sizes[:-1], given["B"].sizes[0]))]
    ),
    "bitsandbytes::int8_scaled_mm": _Op(["A B rows columns bias?"], _like("A", _size("B", 0))),
    "bitsandbytes::int8_mixed_scaled_mm": _Op(
        ["A CA CB rows columns outliers? bias?"], _like("A", _size("CB", 0))
    ),
    "bitsandbytes::int8_vectorwise_quant": _Op(
        ["A"], lambda given: [Tensor("int8", given["A"].sizes)]
    ),
    # These two record the result's dtype as torch's code for it.
    "bitsandbytes::dequantize_4bit": _Op(
        ["A absmax #blocksize $type #shape #dtype"],
        lambda given: [Tensor(_BY_CODE[given["dtype"]], given["shape"])],
    ),
    "bitsandbytes::dequantize_blockwise": _Op(
        ["A absmax code #blocksize #dtype"],
        lambda given: [Tensor(_BY_CODE[given["dtype"]], given["A"].sizes)],
    ),
    "bitsandbytes::optimizer_update_32bit bitsandbytes::optimizer_update_8bit_blockwise": _Op(
        ["$optimizer_name g p state1 state2"]
    ),
    "_C::cutlass_scaled_mm": _Op(["out a b a_scales b_scales bias?"]),
    "_C::cutlass_scaled_mm_azp": _Op(["out a b a_scales b_scales azp_adj azp? bias?"]),
    "_C::cutlass_scaled_fp4_mm": _Op(["out a b a_scales b_scales alpha"]),
    "_C::marlin_gemm _C::gptq_marlin_gemm": _Op(
        [*_MARLIN, *_OLD_MARLIN], _like("a", lambda given: given["size_n"])
    ),
    "_C::machete_mm": _Op(["A B #type #out_type scales? zeros?"], _like("A", _size("B", 1))),
    "_C::gptq_gemm": _Op(["a b_q_weight zeros scales"], _like("a", _size("b_q_weight", 1))),
    "_C::awq_gemm": _Op(
        ["_in_feats _kernel scales zeros"], _like("_in_feats", _size("_kernel", 1, 8))
    ),
    "vllm::rocm_unquantized_gemm vllm::rocm_unquantized_gemm_impl": _Op(
        ["x weight bias?"], _like("x", _size("weight", 0)), may_delegate=True
    ),
    "_rocm_C::wvSplitK _rocm_C::LLMM1": _Op(["in_a in_b"], _like("in_b", _size("in_a", 0))),
    "_C::paged_attention_v1": _Op([f"out {_CACHES}"]),
    "_C::paged_attention_v2": _Op([f"out exp_sums max_logits tmp_out {_CACHES}"]),
    "_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash": _Op(
        ["key value key_cache value_cache slot_mapping"]
    ),
    "_C::rotary_embedding": _Op(["positions query key? #head_size cos_sin_cache"]),
    "_C::rms_norm": _Op(["result input weight? #epsilon"]),
    "_C::fused_add_rms_norm": _Op(["input residual weight? #epsilon"]),
    "_C::silu_and_mul _C::mul_and_silu _C::gelu_and_mul _C::gelu_tanh_and_mul _C::gelu_new "
    "_C::gelu_fast _C::gelu_quick _C::swigluoai_and_mul": _Op(["result input"]),
    "_C::static_scaled_fp8_quant _C::dynamic_scaled_fp8_quant _C::static_scaled_int8_quant "
    "_C::dynamic_per_token_scaled_fp8_quant _C::dynamic_scaled_int8_quant": _Op(
        ["result input scale"]
    ),
    "_C::per_token_group_fp8_quant": _Op(["input result scale"]),
    "_moe_C::topk_softmax": _Op(["weights indices experts gating_output"]),
    "_moe_C::moe_sum": _Op(["input output"]),
}
LIBRARY_OPS = {name: op for names, op in _BY_NAMES.items() for name in names.split()}


def library_call(name: str, operands: Sequence[Operand]) -> LibraryCall | None:
    """Returns the call by the first signature that fits, or None if none does."""
    op = LIBRARY_OPS[name]
    for words in map(str.split, op.signatures):
        if len(words) <= len(operands) and all(map(_fits, words, operands)):
            names = [word.strip("#$?") for word in words]
            known = [None if type(each) is Unknown else each for each in operands[: len(words)]]
            try:
                results = op.results(dict(zip(names, known, strict=True)))
            except (LookupError, TypeError):  # a size or a value is missing
                return None
            return LibraryCall(f"({' '.join(names)})", known, results)
    return None


def _fits(word: str, operand: Operand) -> bool:
    if word[0] in "#$":
        return type(operand) is not Tensor and (word[0] == "#" or operand is None)
    return type(operand) is Tensor or (operand is None and word.endswith("?"))
