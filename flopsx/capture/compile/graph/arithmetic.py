"""Computes the MACs and FLOPs of a node in a fused op, by the cost rules of eager mode."""

import math
from typing import Any, NamedTuple

from flopsx.capture.compile.graph.listing import SUM_OF_PRODUCTS, Node
from flopsx.capture.compile.graph.shapes import Shape, Sizes, Symbolic
from flopsx.capture.formulas import schema_arguments
from flopsx.capture.native import native

# Inductor's own primitives, with their FLOPs for each element of the result or of the first input.
_PER_RESULT = {
    "fma": 2,
    "mul_rn": 1,
    SUM_OF_PRODUCTS: 1,
    "_low_memory_max_pool_offsets_to_indices": 0,
}
_PER_INPUT = {"prepare_softmax_online": 4, "xor_sum": 1, "var": 4}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_FLEX = {"flex_attention": _ATTENTION, "flex_attention_backward": f"{_ATTENTION}_backward"}
_UNMASKED_BLOCK = 1 << 30  # the size of the one block that flex_attention uses if it has no mask


class Work(NamedTuple):
    macs: int = 0
    flops: int = 0
    recomputed_macs: int = 0
    recomputed_flops: int = 0


class Term(NamedTuple):
    """An op call without node names, so that the calls of equal layers compare equal."""

    space: str
    op: str
    overload: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Shape | None, ...]


def family_of(node: Node) -> str | None:
    if node.is_spelled_out:
        return "product"
    return "attention" if node.op in _FLEX else native.family_of(f"{node.space}::{node.op}")


def has_block_mask(node: Node) -> bool:
    """Whether this is the forward of flex_attention, with a mask that may skip blocks."""
    return node.op == "flex_attention" and _UNMASKED_BLOCK not in node.args[4]


def term_of(node: Node) -> Term | None:
    """Describe a node's call. The `mul` of a spelled-out product counts its `sum` as well."""
    if not node.space or node.viewed or (node.is_spelled_out and node.op == "sum"):
        return None
    results: tuple[Shape | None, ...] = (node.shape,)
    if node.items:
        items = map(node.items.get, range(max(node.items) + 1))
        results = tuple(each.shape if each else None for each in items)
    if node.is_spelled_out:
        return Term("", "product", "", (), (), results)
    if node.op in _FLEX:
        operands = tuple(zip(("query", "key", "value"), _nameless(node.args), strict=False))
        return Term("aten", _FLEX[node.op], "default", (), operands, results)
    kwargs = _nameless(tuple(node.kwargs.items()))
    return Term(node.space, node.op, node.overload, _nameless(node.args), kwargs, results)


def _nameless(value: Any) -> Any:
    if isinstance(value, Node):
        return value.shape
    if type(value) is float:
        return 1.0  # equal layers may differ in a scale, whose value does not affect the cost
    return tuple(map(_nameless, value)) if type(value) is tuple else value


def work_of(term: Term, sizes: Sizes) -> Work | None:
    """Count a call's arithmetic. Return None if the op has no rule, or a size depends on data."""
    try:
        args, kwargs, results = _plain((term.args, term.kwargs, term.results), sizes)
    except LookupError:
        return None
    made = sizes.numel(next(filter(None, term.results), None)) or 0
    if term.op == "product":
        return Work(made, 2 * made)
    if term.op in _PER_RESULT:
        return Work(0, made * _PER_RESULT[term.op])
    if term.space == "prims":
        if term.op.startswith("_low_memory_max_pool"):
            return Work(0, made * math.prod(args[1]))
        taken = math.prod(args[0][1]) if term.op in _PER_INPUT else 0
        return Work(0, taken * _PER_INPUT.get(term.op, 0))  # the others cast, copy or fill
    name, overload = f"{term.space}::{term.op}", term.overload.removeprefix("default")
    parameters = schema_arguments(name, overload)
    if parameters is None:
        return None
    args += [dict(kwargs).get(each, default) for each, default in parameters[len(args) :]]
    found = native.cost_of(name, overload, args, results)
    return Work(*found[0][:2], *found[1][:2]) if found else None


def _plain(value: Any, sizes: Sizes) -> Any:
    if isinstance(value, Symbolic):
        return (sizes.of(value.expression) or [...])[0]
    if isinstance(value, Shape):
        if (values := sizes.of(value.sizes)) is None:
            raise LookupError(value)
        return value.dtype, list(map(int, values))
    return [_plain(each, sizes) for each in value] if type(value) is tuple else value
