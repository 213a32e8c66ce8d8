"""Names the arguments of FlashAttention 2's functions, as its cost rule expects them.

The functions take tensors, then numbers, and have no names for them. The releases differ in which
tensors they take, and in the numbers after the window.
"""

import functools
from collections.abc import Callable
from typing import Any

# Gradients are written to dq, dk and dv, which the functions also return.
_GRADIENTS = "dout q k v out softmax_lse - - -"
_PACKED = "q k v out cu_seqlens_q cu_seqlens_k seqused_k"
_CACHED = "q k v k_new v_new seqused_k rotary_cos rotary_sin cache_batch_idx"
_TENSORS = {
    "fwd": ["q k v out alibi_slopes", "q k v out"],
    "bwd": [f"{_GRADIENTS} alibi_slopes", _GRADIENTS],
    "varlen_fwd": [
        f"{_PACKED} leftpad_k block_table alibi_slopes",
        f"{_PACKED} block_table alibi_slopes",
        f"{_PACKED} alibi_slopes",
    ],
    "varlen_bwd": [
        f"{_GRADIENTS} cu_seqlens_q cu_seqlens_k alibi_slopes",
        f"{_GRADIENTS} cu_seqlens_q cu_seqlens_k",
    ],
    "fwd_kvcache": [
        f"{_CACHED} leftpad_k block_table alibi_slopes out",
        f"{_CACHED} block_table alibi_slopes out",
    ],
}


def _operands(names_by_count: dict[int, list[str]], *args: Any) -> dict[str, Any]:
    count = next(at for at, each in enumerate(args) if isinstance(each, int | float))
    operands = dict(zip(names_by_count[count], args, strict=False))
    operands.pop("-", None)
    if "cu_seqlens_q" in operands:
        operands["max_seqlen_q"], operands["max_seqlen_k"] = args[count : count + 2]
    # The mask is the first flag that two integers follow.
    kinds = list(map(type, args))
    at = next(at for at in range(count, len(args)) if kinds[at : at + 3] == [bool, int, int])
    operands["causal"], operands["window_size_left"], operands["window_size_right"] = args[at:][:3]
    return operands


FUNCTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    name: functools.partial(_operands, {len(each.split()): each.split() for each in releases})
    for name, releases in _TENSORS.items()
}
