"""Finds the module and the phase of each node that Inductor lowered.

Inductor's passes rename, drop and replace traced nodes, so the traced graph and the lowered graph
are walked side by side, starting from their inputs.
"""

import heapq
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from flopsx.capture.compile.graph.callers import IN_OPTIMIZER
from flopsx.capture.compile.graph.listing import (
    SUM_OF_PRODUCTS,
    VIEWS,
    Listing,
    Node,
    Owner,
    Stack,
    is_product,
    stack_of,
)
from flopsx.capture.compile.graph.retrace import nodes_of
from flopsx.capture.compile.graph.shapes import Sizes

# Inductor's passes add and drop these ops freely, so matching looks through them.
_PASSED = VIEWS | {"getitem", "clone", "convert_element_type", "_to_copy", "lift_fresh_copy"}
_SPELLED_OUT = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_FARTHEST = 200  # how many nodes are searched for a node that a pass has moved


@dataclass(eq=False, slots=True)
class _Traced:
    name: str
    index: int
    op: str
    numel: int | None
    scalars: tuple[float, ...]
    owner: Owner
    is_backward: bool
    is_product: bool
    is_spelled_out: bool
    inputs: list["_Traced"]  # looking through _PASSED ops, and without constants
    ancestors: int  # a bit mask by index, which includes this node
    users: list["_Traced"] = field(default_factory=list)
    first_equal: "_Traced | None" = None  # of equal nodes, the partitioner keeps only the first


def module_calls(graph: fx.GraphModule) -> Counter[Stack]:
    """Count the module calls that begin in this graph. Under DDP, a call may span several."""
    calls: set[tuple[Stack, str]] = set()
    begun = set()
    for node in nodes_of(graph):
        modules = node.meta.get("nn_module_stack") or {}
        stack = stack_of(modules)
        its = {(stack[: depth + 1], key) for depth, key in enumerate(modules)}
        if node.op != "placeholder":
            calls |= its
        elif node.graph is graph.graph and "source_fn_stack" in node.meta:  # from an earlier split
            begun |= its
    counts: Counter[Stack] = Counter()
    for call in calls:
        counts[call[0]] += call not in begun
    return counts


class Trace:
    """The traced graph, with the lowered nodes that have been matched to it so far."""

    def __init__(self, graph: fx.Graph, sizes: Sizes, holders: list[str | None]) -> None:
        self.uncalled: set[Stack] = set()  # children whose weights their parents use
        self._sizes = sizes
        self._has_backward = False  # known after the inputs, which include the gradients
        names = (each.name for each in graph.find_nodes(op="placeholder"))
        inputs = [name for name in names if not name.startswith("tangents")]
        # The counts differ if a tensor subclass was taken apart into several inputs.
        is_paired = len(inputs) == len(holders)
        self._holders = dict(zip(inputs, holders, strict=True)) if is_paired else {}
        self._moved: dict[int | None, Stack | None] = {}  # by autograd sequence number
        self._named: dict[str, _Traced] = {}
        self._inputs: dict[bool, list[_Traced]] = {False: [], True: []}  # True: gradients
        self._stands_for: dict[str, _Traced | None] = {}
        # The op, place and twin of each node of the lowered forward graph.
        self._forward: dict[str, tuple[str, _Traced | None, _Traced | None]] = {}
        self._equals: dict[str, _Traced] = {}
        for node in graph.nodes:
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        meta, value = node.meta, node.meta.get("val")
        value = next(iter(value), None) if isinstance(value, tuple | list) else value
        space, op = _op_of(node.target)
        given: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), given.append)
        # The backward of a custom autograd Function has no tag, and another node's sequence number.
        tag = meta.get("partitioner_tag")
        is_backward = "backward" in tag if tag else self._has_backward
        self._has_backward |= is_backward
        stack = stack_of(meta.get("nn_module_stack"))
        if is_backward and "fwd_nn_module_stack" in meta:
            stack = stack_of(meta["fwd_nn_module_stack"])
        elif (is_backward or op == "copy_") and given and not stack:
            # A sum of two gradients, or a buffer's update, belongs to the owner of its later input.
            made = (self._named[each.name] for each in given)
            stack = max(made, key=lambda each: each.index).owner.stack
        optimizes = not stack and IN_OPTIMIZER.search(meta.get("stack_trace") or "")
        inputs = list(filter(None, (self._stands_for[each.name] for each in given)))
        if is_backward:
            stack = (tag and self._moved.get(meta.get("seq_nr"))) or stack
        elif node.op == "call_function":
            stack = self._to_child(stack, meta, inputs)
        numel = value.numel() if torch.is_tensor(value) else None
        is_factor = op == "sum" or (op == "mul" and len(given) == 2)
        traced = self._named[node.name] = _Traced(
            node.name,
            len(self._named),
            op,
            numel if isinstance(numel, int) else None,
            tuple(each for each in node.args if isinstance(each, float)),
            Owner(stack, "optimizer" if optimizes else None),
            is_backward,
            is_product(space, op),
            is_factor and _op_of(meta.get("original_aten"))[1] in _SPELLED_OUT,
            inputs,
            1 << len(self._named),
        )
        if node.op == "call_function" and "rand" not in op:
            args = fx.node.map_arg(
                (node.args, node.kwargs), lambda x: _first(self._named[x.name]).name
            )
            traced.first_equal = self._equals.setdefault(f"{node.target}{args}", traced)
            traced.ancestors |= _first(traced).ancestors
        if node.op == "placeholder" and numel is not None:
            self._inputs[node.name.startswith("tangents")].append(traced)
            self._stands_for[node.name] = traced
        elif op in _PASSED or not inputs:
            self._stands_for[node.name] = self._stands_for[given[0].name] if inputs else None
        else:
            self._stands_for[node.name] = traced
            for each in dict.fromkeys([*inputs, *map(_first, inputs)]):
                traced.ancestors |= each.ancestors
                each.users.append(traced)

    def _to_child(self, stack: Stack, meta: dict[str, Any], inputs: list[_Traced]) -> Stack:
        """Extend a product's module stack by the child that holds one of its operands, if any."""
        inside = (stack[-1] if stack else "L['self']") + "."
        holders = (self._holders.get(each.name) for each in inputs)
        child = next((each for each in holders if each and each.startswith(inside)), None)
        moved = None
        if child and is_product(*_op_of(meta.get("original_aten"))):
            self.uncalled.add(moved := (*stack, child))
        # Keep the first entry, since ops without an autograd node repeat the last number.
        self._moved.setdefault(meta.get("seq_nr"), moved)
        return moved or stack

    def align(self, listing: Listing, is_backward: bool) -> None:
        """Set each lowered node's `owner` from its *twin*, which is the traced node it matches.

        A node's *place* is the latest traced node that is known to be the node or its ancestor.
        """
        places: dict[Node, _Traced | None] = dict.fromkeys(listing.nodes.values())
        tensors = [node for node in listing.inputs if node.shape]
        given = [node for node in tensors if node.name.startswith("tangents") == is_backward]
        if len(given) == len(self._inputs[is_backward]):
            places.update(zip(given, self._inputs[is_backward], strict=True))
        else:  # frozen weights are not inputs of the lowered graph
            places.update((node, self._stands_for.get(node.name)) for node in given)

        twins: dict[Node, _Traced] = {}
        used: set[_Traced] = set()
        for node in listing.nodes.values():
            op, place, twin = self._forward.get(node.name, (None, None, None))
            # What a pass added to the forward graph may have the name of an unrelated node here.
            is_recomputed = (
                op is not None and op not in ("getitem", SUM_OF_PRODUCTS) and _is_traced(node, op)
            )
            if is_backward and (is_recomputed or (op is not None and not node.op)):
                places[node] = place  # recomputed, or saved from forward
            elif node.op:
                places[node], twin = self._follow(node, places, used, is_backward)
            if twin and node.op:
                twins[node] = twin
                used.add(twin)
        if not is_backward:
            self._forward = {each.name: (each.op, places[each], twins.get(each)) for each in places}

        for node, twin in twins.items():
            is_recomputed = is_backward and not twin.is_backward
            node.owner = twin.owner._replace(phase="recompute") if is_recomputed else twin.owner
            by_pass = twin.is_product and (_is_factor(node) or node.op == "sum")
            node.is_spelled_out = by_pass or (twin.is_spelled_out and node.op == twin.op)
        owned = set(twins)
        for node in reversed(places):  # a node that a pass added belongs to its first user
            if node not in owned and (users := [each for each in node.users if each in owned]):
                node.owner = users[0].owner
                owned.add(node)
        for node in places:  # or else to its latest input
            if node not in owned and node.op:
                if known := [each for each in node.inputs if each in owned]:
                    node.owner = max(known, key=lambda each: each.index).owner
                owned.add(node)

    def _follow(
        self, node: Node, places: dict[Node, _Traced | None], used: set[_Traced], is_backward: bool
    ) -> tuple[_Traced | None, _Traced | None]:
        """Return the node's place and its twin."""
        product = node.is_product
        sources = list(
            filter(
                None, map(places.get, _operands_without_addend(node) if product else node.inputs)
            )
        )
        numel = self._sizes.numel(node.first_shape)
        namesake = self._named.get(node.name)
        if namesake and (_reshape_as_view(namesake.op), namesake.numel) != (
            _reshape_as_view(node.op),
            numel,
        ):
            namesake = None
        if node.op in _PASSED or not sources:
            place = places[node.inputs[0]] if sources else None
            is_same = namesake and self._stands_for[node.name] is place
            return place, namesake if is_same else None

        latest = max(sources, key=lambda each: each.index)
        if _is_factor(node):
            products = (each for each in latest.users if each.is_product and each not in used)
            twin = next((each for each in products if set(sources) <= set(each.inputs)), None)
            return twin or latest, twin
        op = "add" if node.op == SUM_OF_PRODUCTS else node.op
        if not product and op == node.op and not _is_traced(node, op):
            adds_bias = len(sources) == 2 and sources[1] in latest.inputs
            adds_up = _is_factor(node.inputs[0])
            return latest, latest if latest.is_product and (adds_bias or adds_up) else None
        scalars = tuple(each for each in node.args if isinstance(each, float))

        def fits(each: _Traced) -> bool:
            alike = each.is_product if product else each.op == op
            return alike and all(each.ancestors >> source.index & 1 for source in sources)

        def likeness(each: _Traced) -> tuple[object, ...]:
            exact = (
                list(map(_first, each.inputs)) == list(map(_first, sources))
                and each.scalars == scalars
            )
            named = each is namesake
            side = each.is_backward == is_backward
            return product and named, exact, named, each.numel == numel, each not in used, side

        near = [each for each in latest.users if fits(each)]
        if namesake and (fits(namesake) or (product and not near)):
            near.append(namesake)
        if not any(each.numel == numel or numel is None for each in near):
            near += self._downstream(latest, fits)
        twin = max(near, key=likeness, default=None)
        # The results of a node that a pass merged from several match no single traced node.
        is_one = twin and (twin.op == node.op or not node.items)
        return twin if is_one else latest, twin

    def _downstream(self, start: _Traced, fits: Callable[[_Traced], bool]) -> list[_Traced]:
        found, seen, heap = [], {start}, [(start.index, start)]
        while heap and len(seen) < _FARTHEST:
            _, each = heapq.heappop(heap)
            if each is not start and fits(each):
                found.append(each)
                continue
            for user in set(each.users) - seen:
                seen.add(user)
                heapq.heappush(heap, (user.index, user))
        return found


def _first(traced: _Traced) -> _Traced:
    return traced.first_equal or traced


def _op_of(target: object) -> tuple[str, str]:
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace, target.__name__.partition(".")[0]
    return "", getattr(target, "__name__", "")


def _reshape_as_view(op: str) -> str:
    return "view" if op in ("reshape", "_unsafe_view") else op


def _is_traced(node: Node, op: str) -> bool:
    """Whether tracing made the node. Inductor's passes put the overload in their nodes' names."""
    return node.op == op and re.sub(r"_\d+$", "", node.name).strip("_") == op.strip("_")


def _is_factor(node: Node) -> bool:
    """Whether a pass made this `mul` and a `sum` of it, as it may in place of a product."""
    is_summed = node.op == "mul" and [each.op for each in node.users] == ["sum"]
    return is_summed and not _is_traced(node, "mul")


def _operands_without_addend(node: Node) -> list[Node]:
    """Return a product's operands without the addend, which a pass may have folded in."""
    if node.op in ("addmm", "baddbmm") or node.op.endswith("pointwise_"):
        return node.inputs[1:]
    if node.overload.startswith("binary"):
        return [node.inputs[0], *node.inputs[2:]]
    if node.op == "_mkl_linear" or (node.space == "mkldnn" and not node.overload):
        return node.inputs[:1]
    return node.inputs[:3] if node.op == "flex_attention" else node.inputs
