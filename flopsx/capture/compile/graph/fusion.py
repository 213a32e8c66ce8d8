"""Finds which nodes of the graph each call of the generated code stands for.

A dispatcher op is matched by its name and its order. On a CPU a fused op does not list its nodes,
so they are inferred from the op's inputs and from the calls that read its outputs. Each node goes
to one fused op, even if Inductor computes the node in several.
"""

import functools
import heapq
from collections import defaultdict
from typing import NamedTuple

from flopsx.capture.compile.graph.calls import Call, Calls, Use, Value
from flopsx.capture.compile.graph.listing import Listing, Node
from flopsx.capture.compile.graph.products import (
    canonical,
    is_empty,
    match_products,
    ops_called_as,
    products_in,
    union,
)
from flopsx.capture.compile.graph.shapes import Shape, Sizes

_LOOKUPS = {"embedding", "index", "_unsafe_index", "index_select", "gather"}
_SCATTERS = {"index_put": -1, "scatter": -1, "slice_scatter": 1, "select_scatter": 1}
# These ops may leave no trace in the generated code.
_VANISHING = {"clone", "cat", "copy", "full", "getitem", "convert_element_type", "empty"}


class Traffic(NamedTuple):
    """A buffer that a fused op reads or writes: the `whole`, unless the `parts` add up to less."""

    whole: Shape
    parts: tuple[Shape, ...] = ()


def traffic_of_op(node: Node) -> list[Traffic]:
    tensors = (*node.inputs, node, *node.items.values())
    return [Traffic(each.shape) for each in tensors if each.shape]


class Fusion:
    def __init__(self, listing: Listing, calls: Calls, sizes: Sizes) -> None:
        self.node_of: dict[Call, Node] = {}  # for dispatcher ops and opaque code
        self.nodes_in: dict[Call, list[Node]] = {call: [] for call in calls.all}
        # For a fused op that only copies another op's operands: that op, and each copy's shape.
        self.copies_in: dict[Call, list[tuple[Node, Shape]]] = defaultdict(list)
        self._listing, self._sizes = listing, sizes
        self._unmatched: dict[str, list[Node]] = defaultdict(list)  # by op name
        self._node_by_value: dict[Value, Node] = {}
        self._templates: dict[Call, Node] = {}  # the node that each template is built around
        self._largest_numel = functools.cache(self._largest_buffer)
        self._match(calls.all)

        # Sources are graph inputs and the results of dispatcher ops. Sets of them are bit masks.
        self._bits: dict[Node, int] = {}
        for node in (*listing.inputs, *self.node_of.values(), *self._templates.values()):
            self._bits[node] = 1 << len(self._bits)
        self._sources = {node for node in listing.nodes.values() if not node.op}
        self._sources.update(self.node_of.values())
        self._taken = self._sources.union(*(x.items.values() for x in self.node_of.values()))
        self._sources_needed: dict[Node, int] = {}
        for node in listing.nodes.values():
            # A template need not read all inputs of its node: attention skips half of a block mask.
            is_given = node in self._sources or node in self._bits
            needed = () if is_given else (self._sources_needed[each] for each in node.inputs)
            self._sources_needed[node] = self._bits.get(node, 0) | union(needed)
        self._sources_read: dict[Call, int] = {}
        # These are read directly, or through other fused ops.
        self._sources_available: dict[Call | None, int] = {None: 0}
        for call in calls.all:
            values = [*call.values_read(), *call.updates]
            own = self._bits[self._templates[call]] if call in self._templates else 0
            self._sources_read[call] = own | union(map(self._bit_of, values))
            earlier = (
                self._sources_available[each.call]
                for each in values
                if each.call not in self.node_of
            )
            self._sources_available[call] = self._sources_read[call] | union(earlier)

        wanted = self._wanted(calls)
        fused = [call for call in calls.all if call.kind == "fused"]
        for call in fused:
            self._claim(call, wanted[call])
        self._place_the_rest(fused)

    def check(self) -> None:
        """Raise LookupError unless every product is matched to exactly one call."""
        # A tap counts an unmatched dispatcher op, so a fused op must not count that node as well.
        strays = (call for call in self.nodes_in if call not in self.node_of)
        has_stray = any(call.is_product or call.name == "invoke_subgraph" for call in strays)
        placed = {node for nodes in self.nodes_in.values() for node in nodes}
        for node in self._listing.nodes.values():
            if not node.is_product or is_empty(node, self._sizes):
                continue
            if node in self._unmatched[canonical(node.op)] and (has_stray or node not in placed):
                raise LookupError(f"its {node.op} could not be matched to one generated call")

    def traffic(self, call: Call) -> list[Traffic]:
        taken: dict[Node, dict[Node, Shape]] = defaultdict(dict)
        for node in self.nodes_in[call]:
            for position, each in enumerate(node.inputs):
                is_table = position == 0 and node.op in _LOOKUPS
                if shape := node.shape if is_table else each.shape:
                    taken[each.base][node if is_table else each] = shape
        found = []
        for use in dict.fromkeys(call.reads):
            held = self._node_in(use.values[-1]) if len(use.values) == 1 else None
            if whole := use.shape or self._shape_of(use.values[-1]):
                found.append(Traffic(whole, tuple(taken[held].values()) if held else ()))
        updated = {each.name for each in call.updates}
        for value in call.writes:
            if whole := self._shape_of(value):
                scattered = self._scattered(call, value.name) if value.name in updated else ()
                found.append(Traffic(whole, scattered))
        return found

    def _scattered(self, call: Call, name: str) -> tuple[Shape, ...]:
        shapes = (
            node.inputs[_SCATTERS[canonical(node.op)]].shape
            for node in self.nodes_in[call]
            if canonical(node.op) in _SCATTERS and node.inputs[0].base.name == name
        )
        return tuple(filter(None, shapes))

    def _node_in(self, value: Value) -> Node | None:
        if value.call is None:
            return self._listing.nodes.get(value.name)
        if node := self.node_of.get(value.call):
            return node if value.item is None else node.items.get(value.item, node)
        return self._node_by_value.get(value)

    def _shape_of(self, value: Value) -> Shape | None:
        node = self._listing.nodes.get(value.name) or self._node_in(value)
        return value.shape or (node.shape if node else None)

    def _bit_of(self, value: Value) -> int:
        node = self.node_of.get(value.call) if value.call else self._listing.nodes.get(value.name)
        return self._bits.get(node, 0) if node else 0

    def _match(self, calls: list[Call]) -> None:
        has_templates = any(call.is_template for call in calls)
        products = match_products(self._listing, calls, self._sizes) if has_templates else {}
        matched = {each for node in products.values() for each in (node, *products_in(node))}
        for node in self._listing.nodes.values():
            if node not in matched:
                self._unmatched[canonical(node.op)].append(node)
        for call in sorted(calls, key=lambda call: call.order):
            if product := products.get(call):
                (self._templates if call.is_template else self.node_of)[call] = product
                if call.claims_ops:
                    self._node_by_value[call.writes[0]] = product
                    call.writes[0].shape = product.shape
            elif call.kind != "fused":
                is_user_kernel = call.kind == "opaque" and call.name not in self._unmatched
                name = "triton_kernel_wrapper_mutation" if is_user_kernel else canonical(call.name)
                for op in ops_called_as(name):
                    if self._take(call, op):
                        break

    def _take(self, call: Call, op: str) -> bool:
        """Match the call to the first node that fits, since fused ops may have earlier nodes."""
        nodes = self._unmatched[op]
        inputs = {self._node_in(each) for each in call.values_read() if each.call is None}
        numel = self._sizes.numel(call.writes[0].shape) if call.writes else None
        for node in nodes:
            fits = numel is None or self._sizes.numel(node.shape) in (None, numel)
            if fits and all(self._leads_to(each, node) for each in inputs if each and each.shape):
                self.node_of[call] = node
                nodes.remove(node)
                return True
        return False

    def _leads_to(self, given: Node, node: Node) -> bool:
        """Whether `given` is an input of the node, looking through copies that Inductor drops."""
        for each in node.inputs:
            while (each := each.base) is not given and each.op in _VANISHING and each.inputs:
                each = each.inputs[0]
            if each is given:
                return True
        return False

    def _wanted(self, calls: Calls) -> dict[Call, list[Node]]:
        """Find the nodes whose results each fused op is known to write."""
        wanted: dict[Call, list[Node]] = defaultdict(list)

        def note(use: Use, node: Node, consumer: Node | None) -> None:
            for value in use.values:
                if value.call and value.call.kind == "fused" and value not in self._node_by_value:
                    self._node_by_value[value] = base = node.base
                    wanted[value.call].append(base)
                    is_source = (base.inputs[0] if base.op == "getitem" else base) in self._sources
                    if is_source and consumer and (shape := value.shape or node.shape):
                        self.copies_in[value.call].append((consumer, shape))

        for call, node in self.node_of.items():
            for use, argument in zip(call.reads, node.inputs, strict=False):
                note(use, argument, node)
        for output, result in zip(calls.outputs, self._listing.outputs, strict=False):
            if output and isinstance(result, Node):
                note(output, result, None)
        updates: dict[str, list[Node]] = defaultdict(list)
        for node in self._listing.nodes.values():
            if node.op.endswith("_") and node.inputs:
                targets = node.args[0] if type(node.args[0]) is tuple else node.inputs[:1]
                for target in targets:
                    updates[target.base.name].append(node)
        for call, node in self._templates.items():
            wanted[call] += [node, *products_in(node)]
        for call in calls.all:
            for value in call.updates:
                wanted[call] += updates[value.name]
        return wanted

    def _claim(self, first: Call, nodes: list[Node]) -> None:
        """Give a fused op the `nodes` that it writes, and the ancestors that it computes."""
        pending = [(first, nodes)]
        while pending:
            call, written = pending.pop()
            given = [each for each in call.values_read() if each.call and each.call.kind == "fused"]
            seen, own = set(written), set(written)
            heap = sorted((-node.index, node) for node in seen)
            while heap:
                _, node = heapq.heappop(heap)
                if node in self._taken:
                    continue
                if self._can_compute(call, node):
                    if node not in own and (maker := self._made_earlier(node, call, given)):
                        pending.append((maker, [node]))
                        continue
                    self._taken.add(node)
                    self.nodes_in[call].append(node)
                for each in {each.base for each in node.inputs} - seen:
                    seen.add(each)
                    heapq.heappush(heap, (-each.index, each))

    def _can_compute(self, call: Call | None, node: Node) -> bool:
        """Whether the call has read every source that the node depends on."""
        return not self._sources_needed[node] & ~self._sources_available[call]

    def _made_earlier(self, node: Node, call: Call, given: list[Value]) -> Call | None:
        """Return the earlier fused op that computed the node, if `call` only reads the result."""
        able = [each for each in given if self._can_compute(each.call, node)]
        for value in able:
            if value not in self._node_by_value and self._alike(value.shape, node.shape):
                self._node_by_value[value] = node
                return value.call
        # The second half of a split reduction reads only partial results, not the elements.
        largest = max(self._sizes.numel(each.shape) or 0 for each in (node, *node.inputs[:1]))
        for value in able:
            if self._largest_numel(call) < largest <= self._largest_numel(value.call):
                return value.call
        bases = (each.base for each in node.inputs)
        direct = union(self._sources_needed[each] for each in bases if each in self._sources)
        return able[0].call if able and direct & ~self._sources_read[call] else None

    def _largest_buffer(self, call: Call) -> int:
        shapes = [*map(self._shape_of, call.writes)]
        shapes += (use.shape or self._shape_of(use.values[-1]) for use in call.reads)
        return max((self._sizes.numel(each) or 0 for each in shapes), default=0)

    def _alike(self, one: Shape | None, other: Shape | None) -> bool:
        numel = self._sizes.numel
        return bool(one and other and one.dtype == other.dtype and numel(one) == numel(other))

    def _place_the_rest(self, fused: list[Call]) -> None:
        for node in self._listing.nodes.values():
            is_work = node.inputs and not node.viewed and canonical(node.op) not in _VANISHING
            if node not in self._taken and is_work and node.first_shape and fused:
                able = (each for each in fused if self._can_compute(each, node))
                self.nodes_in[next(able, fused[-1])].append(node)
        for nodes in self.nodes_in.values():
            nodes.sort(key=lambda node: node.index)
