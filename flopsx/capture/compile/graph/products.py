"""Matches calls to products by the data that reaches them, in code that has templates.

Buffers are numbered in the order of the nodes, which is enough to match dispatcher ops. But a
template writes the buffer of the last op that is fused into it, and its name may be any layer's.
"""

import functools
import operator
from collections.abc import Iterable

from flopsx.capture.compile.graph.calls import Call, Value
from flopsx.capture.compile.graph.listing import SUM_OF_PRODUCTS, Listing, Node
from flopsx.capture.compile.graph.shapes import Sizes

_ALIASES = {"bias_addmm": "addmm", "scatter_reduce": "scatter", "scatter_add": "scatter"}


def canonical(op: str) -> str:
    """Return the name that a node and its call have in common."""
    op = op.removeprefix("_unsafe_").removesuffix("_dtype").rstrip("_")
    return _ALIASES.get(op, op)


def products_in(node: Node) -> list[Node]:
    return node.inputs if node.op == SUM_OF_PRODUCTS else [node]


def is_empty(product: Node, sizes: Sizes) -> bool:
    """Inductor may generate no call for a product with an empty operand."""
    return any(sizes.numel(each.shape) == 0 for each in _operands_without_mask(product))


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def match_products(listing: Listing, calls: list[Call], sizes: Sizes) -> dict[Call, Node]:
    """Give each call, as they run, the first product whose ancestors' data has reached it."""
    nodes = listing.nodes.values()
    pending = [x for x in nodes if x.op == SUM_OF_PRODUCTS or x.is_product]
    pending = [each for each in pending if not is_empty(each, sizes)]
    # Sets of ancestors are bit masks of the inputs, the products and their results. A scalar input
    # is passed by its value, so no call is seen to read it.
    tensors = (each for each in listing.inputs if each.shape and each.shape.sizes)
    marked = [*tensors, *(x for each in pending for x in (each, *each.items.values()))]
    bits = {node.name: 1 << at for at, node in enumerate(marked)}
    above: dict[Node, int] = {}
    for node in nodes:
        if node.op == SUM_OF_PRODUCTS:
            above[node] = union(above[each] for each in node.inputs)
            bits[node.name] = union(bits.get(each.name, 0) for each in node.inputs)
        else:
            above[node] = union(
                above[each] | bits.get(each.name, 0) for each in _operands_without_mask(node)
            )
    direct = {
        node: union(
            bits.get(x.base.name, 0)
            for each in products_in(node)
            for x in _operands_without_mask(each)
        )
        for node in pending
    }

    found: dict[Call, Node] = {}
    reached: dict[Call, int] = {}
    for call in calls:
        values = (*call.values_read(), *call.updates)
        given = union(bits.get(_name_of(each, found), 0) for each in values)
        known = given | union(reached[each.call] for each in values if each.call)
        candidates = pending if call.is_template or call.is_product else ()
        if able := [each for each in candidates if _may_run(call, each)]:
            written = {sizes.numel(each.shape) for each in call.writes}
            mismatches = (
                (
                    (above[each] & ~known).bit_count(),
                    sizes.numel(each.first_shape) not in written,
                    -(direct[each] & given).bit_count(),
                    each.index,
                    each,
                )
                for each in able
            )
            node = found[call] = min(mismatches)[-1]
            pending = [each for each in pending if not bits[each.name] & bits[node.name]]
            results = node.items.values() if call.is_template else ()
            known |= above[node] | union(bits[each.name] for each in (node, *results))
        reached[call] = known
    return found


def _name_of(value: Value, found: dict[Call, Node]) -> str:
    """Return the name of the graph's input, or of the one result of a product, that this is."""
    if value.call is None:
        return value.name
    items = found[value.call].items if value.call in found else {}
    return items[value.item].name if value.item is not None and value.item in items else ""


def _may_run(call: Call, node: Node) -> bool:
    if call.is_template:
        return node.op.startswith(call.template_op) if call.template_op else node.is_product
    return canonical(node.op) in ops_called_as(canonical(call.name))


def ops_called_as(name: str) -> tuple[str, ...]:
    """Return the ops that a call may run. A convolution of width one may be a matrix product."""
    return (name, "convolution") if name in ("mm", "addmm") else (name,)


def _operands_without_mask(node: Node) -> list[Node]:
    """Leave out the block mask, since attention need not read all of it."""
    count = {"flex_attention": 3, "flex_attention_backward": 6}.get(node.op)
    return node.inputs[:count]
