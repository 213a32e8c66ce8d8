"""Finds the module and the phase of each node that Inductor lowered.

Inductor's passes rename, drop and replace traced nodes, so the traced graph and the lowered graph
are walked side by side, starting from their inputs.
"""

import heapq
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from flopsx.capture.compile.graph.arithmetic import is_product
from flopsx.capture.compile.graph.listing import VIEWS, Listing, Node
from flopsx.capture.compile.graph.retrace import nodes_of
from flopsx.capture.compile.graph.shapes import Sizes
from flopsx.capture.compile.graph.weights import with_child

# The paths of the modules that were being called, outermost first, as Dynamo writes them.
Stack = tuple[str, ...]

# Inductor's passes add and drop these ops freely, so matching looks through them.
_PASSED = VIEWS | {"getitem", "clone", "convert_element_type", "_to_copy", "lift_fresh_copy"}
_SPELLED_OUT = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_FARTHEST = 200  # how many nodes are searched for a node that a pass has moved
IN_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\](?!swa_utils|lr_sched)")


class Owner(NamedTuple):
    """The modules and the phase of a node. A `phase` of None means that of the graph's caller."""

    stack: Stack = ()
    phase: str | None = None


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
    """Count the module calls that begin in this graph, since DDP splits graphs at its buckets."""
    calls: set[tuple[Stack, str]] = set()
    begun = set()
    for node in nodes_of(graph):
        modules = node.meta.get("nn_module_stack") or {}
        stack = _stack(modules)
        its = {(stack[: depth + 1], key) for depth, key in enumerate(modules)}
        if node.op != "placeholder":
            calls |= its
        elif node.graph is graph.graph and "source_fn_stack" in node.meta:  # from an earlier split
            begun |= its
    counts: Counter[Stack] = Counter()
    for call in calls:
        counts[call[0]] += call not in begun
    return counts


def _stack(modules: dict[str, tuple[str, Any]] | None) -> Stack:
    return tuple(path for path, _ in (modules or {}).values())


class Trace:
    """The traced graph, with the lowered nodes that have been matched to it so far."""

    def __init__(self, graph: fx.Graph, sizes: Sizes, holders: list[str | None]) -> None:
        self.uncalled: set[Stack] = set()  # children whose weights their parents use
        self._sizes = sizes
        inputs = [each.name for each in graph.find_nodes(op="placeholder")]
        inputs = [name for name in inputs if not name.startswith("tangents")]
        # A tensor subclass is taken apart into several inputs.
        self._holders = (
            dict(zip(inputs, holders, strict=True)) if len(inputs) == len(holders) else {}
        )
        self._moved: dict[int | None, Stack | None] = {}  # by autograd sequence number
        self._named: dict[str, _Traced] = {}
        self._inputs: dict[bool, list[_Traced]] = {False: [], True: []}  # True: gradients
        self._stands_for: dict[str, _Traced | None] = {}
        self._forward: dict[str, tuple[str, _Traced | None, _Traced | None]] = {}
        self._equals: dict[str, _Traced] = {}
        for node in graph.nodes:
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        meta, value = node.meta, node.meta.get("val")
        value = next(iter(value), None) if isinstance(value, tuple | list) else value
        space, op = _op_of(node.target)
        is_backward = "backward" in meta.get("partitioner_tag", "")
        given: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), given.append)
        stack = _stack(meta.get("nn_module_stack"))
        if is_backward and "fwd_nn_module_stack" in meta:
            stack = _stack(meta["fwd_nn_module_stack"])
        elif (is_backward or op == "copy_") and given and not stack:
            # A sum of two gradients, or a buffer's update, belongs to the owner of its later input.
            made = (self._named[each.name] for each in given)
            stack = max(made, key=lambda each: each.index).owner.stack
        optimizes = not stack and IN_OPTIMIZER.search(meta.get("stack_trace") or "")
        inputs = list(filter(None, (self._stands_for[each.name] for each in given)))
        if is_backward:
            stack = self._moved.get(meta.get("seq_nr")) or stack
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
        number = meta.get("seq_nr")
        if is_product(*_op_of(meta.get("original_aten"))):
            moved = with_child(stack, (self._holders.get(each.name) for each in inputs))
            if moved is not stack:
                self.uncalled.add(moved)
                self._moved.setdefault(number, moved)
                return moved
        self._moved.setdefault(number, None)  # ops without an autograd node repeat the last number
        return stack

    def align(self, listing: Listing, is_backward: bool) -> tuple[dict[Node, Owner], set[Node]]:
        """Return each lowered node's owner, and the nodes that spell out a product."""
        places: dict[Node, _Traced | None] = dict.fromkeys(listing.nodes.values())
        tensors = [node for node in listing.inputs if node.shape]
        given = [node for node in tensors if node.name.startswith("tangents") == is_backward]
        if len(given) == len(self._inputs[is_backward]):
            places.update(zip(given, self._inputs[is_backward], strict=True))
        else:  # frozen weights are no inputs
            places.update((node, self._stands_for.get(node.name)) for node in given)

        twins: dict[Node, _Traced] = {}
        used: set[_Traced] = set()
        for node in listing.nodes.values():
            op, place, twin = self._forward.get(node.name, (None, None, None))
            if is_backward and op is not None and (not node.op or _is_traced(node, op)):
                places[node] = place  # saved from forward, or recomputed
            elif node.op:
                places[node], twin = self._follow(node, places, used, is_backward)
            if twin and node.op:
                twins[node] = twin
                used.add(twin)
        if not is_backward:
            self._forward = {each.name: (each.op, places[each], twins.get(each)) for each in places}

        owners = {
            node: twin.owner._replace(phase="recompute")
            if is_backward and not twin.is_backward
            else twin.owner
            for node, twin in twins.items()
        }
        for node in reversed(places):  # a node that a pass added belongs to its first user
            if node not in owners and (users := [each for each in node.users if each in owners]):
                owners[node] = owners[users[0]]
        for node in places:
            if node not in owners and node.op:
                known = [each for each in node.inputs if each in owners]
                owners[node] = owners[max(known, key=lambda x: x.index)] if known else Owner()
        spelled = {node for node, twin in twins.items() if twin.is_spelled_out}
        return owners, {node for node in spelled if node.op == twins[node].op}

    def _follow(
        self, node: Node, places: dict[Node, _Traced | None], used: set[_Traced], is_backward: bool
    ) -> tuple[_Traced | None, _Traced | None]:
        """Return the node's last known traced ancestor, and the traced node that it matches."""
        product = is_product(node.space, node.op)
        sources = list(filter(None, map(places.get, _operands(node) if product else node.inputs)))
        numel = self._sizes.numel(node.first_shape)
        namesake = self._named.get(node.name)
        if namesake and (_family(namesake.op), namesake.numel) != (_family(node.op), numel):
            namesake = None
        if node.op in _PASSED or not sources:
            place = places[node.inputs[0]] if sources else None
            is_same = namesake and self._stands_for[node.name] is place
            return place, namesake if is_same else None

        latest = max(sources, key=lambda each: each.index)
        if not product and not _is_traced(node, node.op):
            adds_bias = latest.is_product and len(sources) == 2 and sources[1] in latest.inputs
            return latest, latest if adds_bias else None
        scalars = tuple(each for each in node.args if isinstance(each, float))

        def fits(each: _Traced) -> bool:
            alike = each.is_product if product else each.op == node.op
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

    def _downstream(self, start: _Traced, fits: Any) -> list[_Traced]:
        found, seen, heap = [], {start}, [(start.index, start)]
        while heap and len(seen) < _FARTHEST:
            _, each = heapq.heappop(heap)
            if each is not start and fits(each):
                found.append(each)
                continue
            for user in each.users:
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(heap, (user.index, user))
        return found


def _first(traced: _Traced) -> _Traced:
    return traced.first_equal or traced


def _op_of(target: object) -> tuple[str, str]:
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace, target.__name__.partition(".")[0]
    return "", getattr(target, "__name__", "")


def _family(op: str) -> str:
    return "view" if op in ("reshape", "_unsafe_view") else op


def _is_traced(node: Node, op: str) -> bool:
    """Whether the node comes from tracing: a pass would have put the overload in its name."""
    return node.op == op and re.sub(r"_\d+$", "", node.name).strip("_") == op.strip("_")


def _operands(node: Node) -> list[Node]:
    """Return a product's operands without the addend, which a pass may have folded into it."""
    if node.op in ("addmm", "baddbmm") or node.op.endswith("pointwise_"):
        return node.inputs[1:]
    if node.overload.startswith("binary"):
        return [node.inputs[0], *node.inputs[2:]]
    if node.op == "_mkl_linear" or (node.space == "mkldnn" and not node.overload):
        return node.inputs[:1]
    return node.inputs[:3] if node.op == "flex_attention" else node.inputs
