"""Names the arguments of Transformer Engine's functions, as its cost rules expect them."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

_PRODUCT = (
    *("A", "transA", "B", "transB", "D", "quantizer", "output_dtype", "bias", "bias_type", "gelu"),
    *("gelu_in", "grad", "workspace", "workspace_size", "accumulate", "use_split_accumulator"),
    "comm_overlap",
)
_GROUPED = (
    *("A", "transA", "B", "transB", "D", "D_type", "m_splits", "bias", "bias_type"),
    *("single_output", "pre_gelu_out", "grad", "workspace", "workspace_size", "accumulate"),
)
# The letters stand for batch, sequence, tokens, heads and width. A digit marks tensors that share
# their memory, but which are passed separately.
_LAYOUT = re.compile(r"(?:NVTE_)?(PAGED_KV_)?((?:_?[BSTH23]{2,4}[23]?D)+)")
_MASK = re.compile("NO_MASK|PADDING|CAUSAL")


def operand_of(value: Any) -> Any:
    """Describe a quantized tensor by its dtype and sizes, since it may claim another dtype."""
    if isinstance(value, list | tuple):
        return list(map(operand_of, value))
    if hasattr(value, "_fp4_dtype"):
        if getattr(value, "_rowwise_data", True) is None:  # size() would warn
            columns, *rows = value._columnwise_data.shape
            return "float4_e2m1fn_x2", (2 * math.prod(rows), columns)
        return "float4_e2m1fn_x2", tuple(value.size())
    if hasattr(value, "_fp8_dtype"):
        is_wide = "E5M2" in _name_of(value._fp8_dtype)
        return "float8_e5m2" if is_wide else "float8_e4m3fn", tuple(value.size())
    return value


def _name_of(member: Any) -> str:
    """Return the name of a member of an enumeration in capitals, or "" for any other value."""
    name = None if isinstance(member, torch.Tensor) else getattr(member, "name", member)
    return name.upper() if isinstance(name, str) else ""


def _product(given: dict[str, Any]) -> dict[str, Any]:
    operands = {name: operand_of(given[name]) for name in ("A", "transA", "B", "transB")}
    return operands | {name: operand_of(given.get(name)) for name in ("bias", "accumulate")}


def _gemm(*args: Any, **kwargs: Any) -> dict[str, Any]:
    given = dict(zip(_PRODUCT, args, strict=False), **kwargs)
    return _product(given) | {"gathers": given.get("comm_overlap") is not None}


def _grouped_gemm(*args: Any) -> dict[str, Any]:
    given = dict(zip(_GROUPED, args, strict=False))
    return _product(given) | {"D": operand_of(given.get("D"))}


def _attention(args: tuple[Any, ...], tensors: Iterable[str]) -> dict[str, Any]:
    """The arguments have no names, and releases insert new ones, so each is found by its kind."""
    first = next(at for at, each in enumerate(args) if isinstance(each, torch.Tensor))
    names = list(map(_name_of, args[:first]))
    paged, layout = next(filter(None, map(_LAYOUT.fullmatch, names))).groups()
    mask = next(filter(_MASK.search, names))
    orders = layout.split("_")
    operands = {
        name: _sequence_first(operand_of(value), orders[-1 if name in ("k", "v") else 0])
        for name, value in zip(tensors, args[first + 2 :], strict=False)
    }
    # Without padding, every sequence has the full length, and the offsets need not be read.
    if "PADDING" in mask or "T" in layout or paged:
        operands["cu_seqlens_q"], operands["cu_seqlens_k"] = args[first : first + 2]
        operands["max_seqlen_q"], operands["max_seqlen_k"] = args[:2]
    if paged:
        later = args[first + 5 :]
        tables = (each for each in later if isinstance(each, torch.Tensor) and each.dim() == 2)
        operands["page_table"] = next(tables)
    at = next(at for at, each in enumerate(args) if isinstance(each, list | tuple))
    operands["window_size_left"], operands["window_size_right"] = args[at]
    # Later releases give the diagonal's corner after the window. Backward has one more flag there.
    flags = args[at + 1 : first - ("dout" in operands)]
    operands["bottom_right_diagonal"] = "BOTTOM_RIGHT" in mask or any(flags[:1])
    return operands | {"causal": "CAUSAL" in mask}


def _sequence_first(operand: Any, order: str) -> Any:
    """Describe a tensor as (batch, length, heads, width), unless it is that or packed already."""
    if order.startswith(("BS", "T")):
        return operand
    if isinstance(operand, torch.Tensor):
        operand = str(operand.dtype).removeprefix("torch."), operand.shape
    dtype, (first, second, third, width) = operand
    return dtype, (second, first, third, width) if order[0] == "S" else (
        first,
        third,
        second,
        width,
    )


FUNCTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "generic_gemm": _gemm,
    "te_general_grouped_gemm": _grouped_gemm,
    "fused_attn_fwd": lambda *args: _attention(args, ("q", "k", "v")),
    "fused_attn_bwd": lambda *args: _attention(args, ("q", "k", "v", "out", "dout")),
    # These keep their groups' sizes on the device. They are wrapped to be listed as uncounted.
    **dict.fromkeys(
        (
            f"te_general_grouped_gemm_for_{each}"
            for each in ("grouped_tensor", "discrete_in", "discrete_out")
        ),
        lambda *args: {},
    ),
}
