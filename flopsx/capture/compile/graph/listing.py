"""Reads the graph that Inductor lowered, from the printed form that it keeps with the code."""

import ast
import functools
import re
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from flopsx.capture.compile.graph.shapes import Shape, Symbolic
from flopsx.capture.native import native

# The paths of the modules that were being called, outermost first, as Dynamo writes them.
Stack = tuple[str, ...]

VIEWS = {
    *("view", "_unsafe_view", "reshape", "permute", "t", "transpose", "expand", "broadcast_in_dim"),
    *("slice", "select", "squeeze", "unsqueeze", "alias", "detach", "as_strided", "unfold"),
    *("split", "split_with_sizes", "unbind", "diagonal", "view_as_real", "view_as_complex"),
}
# max-autotune joins two products and their sum. A listing has three nodes, and this is the sum.
SUM_OF_PRODUCTS = "_mm_plus_mm"
_TENSOR = re.compile(r"(\w+)\[(.*?)\]")
_SYMBOL = re.compile(r"s\d+")
# The name, the header and the statement of a subgraph that returns the result of a single op.
_ONE_OP = re.compile(r"class (\w+)\(.*\s+(def .*)(?:\s+#.*)*\s+((\w+)\b.*)\s+return \4$", re.M)


def stack_of(modules: dict[str, tuple[str, Any]] | None) -> Stack:
    """Return the paths in an `nn_module_stack` of Dynamo's."""
    return tuple(path for path, _ in (modules or {}).values())


class Owner(NamedTuple):
    """The modules and the phase of a node. A `phase` of None means that of the graph's caller."""

    stack: Stack = ()
    phase: str | None = None


@dataclass(eq=False, slots=True)
class Node:
    """A node of the lowered graph. `space` is empty for inputs, constants and getitem."""

    name: str
    index: int
    shape: Shape | None = None
    symbolic: Symbolic | None = None
    space: str = ""
    op: str = ""
    overload: str = ""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: list["Node"] = field(default_factory=list)  # the tensors among the arguments
    users: list["Node"] = field(default_factory=list)
    items: dict[int, "Node"] = field(default_factory=dict)
    viewed: "Node | None" = None  # the node whose memory this node is a view of
    is_product: bool = False
    is_output: bool = False
    # Trace.align() sets these two. Inductor spells out a small product as a `mul` and a `sum`.
    owner: Owner = field(default_factory=Owner)
    is_spelled_out: bool = False

    @property
    def base(self) -> "Node":
        return self.viewed or self

    @property
    def first_shape(self) -> Shape | None:
        return self.items[min(self.items)].shape if self.items else self.shape


@functools.cache
def _contractions() -> frozenset[str]:
    return frozenset(name for name, _, how, _ in native.op_statuses() if how == "contraction")


def is_product(space: str, op: str) -> bool:
    return op.startswith("flex_attention") or f"{space}::{op.rstrip('_')}" in _contractions()


class Listing:
    def __init__(self, text: str) -> None:
        self.nodes: dict[str, Node] = {}
        self.outputs: list[Any] = []
        self._dtypes = {
            short: str(dtype).removeprefix("torch.")
            for dtype, short in vars(sys.modules["torch.fx.graph"])["dtype_abbrs"].items()
        }
        self._one_op = {found[1]: f"{found[2]} {found[3]}" for found in _ONE_OP.finditer(text)}
        lines = (line.strip() for line in text[text.index("def forward(") :].splitlines())
        (header,) = ast.parse(next(lines) + " ...").body
        assert isinstance(header, ast.FunctionDef)
        self.inputs = [self._add(each.arg, each.annotation) for each in header.args.args[1:]]
        for line in lines:
            match ast.parse(line).body[:1]:  # later statements on a line only free variables
                case [
                    ast.AnnAssign(ast.Name(name), annotation, ast.Call(ast.Name(op)) as call)
                ] if op.endswith(SUM_OF_PRODUCTS):
                    self._add_sum_of_products(name, annotation, call)
                case [ast.AnnAssign(ast.Name(name), annotation, value)]:
                    self._define(self._add(name, annotation), value)
                case [ast.Assign([ast.Name(name)], value)]:
                    self._define(self._add(name, None), value)
                case [ast.Return(value)]:
                    found = self._value(value)
                    self.outputs = list(found) if isinstance(found, tuple) else [found]
                    break  # subgraphs follow
        for each in self.outputs:
            if isinstance(each, Node):
                each.is_output = True

    def symbols(self) -> dict[str, tuple[int, int | None]]:
        """Map each size symbol to an input's position, and to a dimension if that is a tensor."""
        found: dict[str, tuple[int, int | None]] = {}
        for position, node in enumerate(self.inputs):
            if node.symbolic and _SYMBOL.fullmatch(node.symbolic.expression):
                found[node.symbolic.expression] = (position, None)
            elif node.shape and "s" in node.shape.sizes:
                sizes = ast.parse(f"[{node.shape.sizes}]", mode="eval").body
                for dimension, size in enumerate(getattr(sizes, "elts", ())):
                    if isinstance(size, ast.Name) and _SYMBOL.fullmatch(size.id):
                        found.setdefault(size.id, (position, dimension))
        return found

    def _add(self, name: str, annotation: ast.expr | None) -> Node:
        node = self.nodes[name] = Node(name, len(self.nodes))
        text = str(getattr(annotation, "value", ""))
        if text.startswith("Sym("):
            node.symbolic = Symbolic(text[4:-1])
        elif (match := _TENSOR.match(text)) and match[1] in self._dtypes:
            node.shape = Shape(self._dtypes[match[1]], match[2])
        return node

    def _add_sum_of_products(self, name: str, annotation: ast.expr, call: ast.Call) -> None:
        given = sorted((each.arg or "", ast.unparse(each.value)) for each in call.keywords)
        a, b, c, d = (operand for _, operand in given)
        for each, source in (
            (f"{name}_left", f"aten.mm.default({a}, {b})"),
            (f"{name}_right", f"aten.mm.default({c}, {d})"),
            (name, f"inductor.{SUM_OF_PRODUCTS}({name}_left, {name}_right)"),
        ):
            self._define(self._add(each, annotation), ast.parse(source, mode="eval").body)
        self.nodes[name].is_product = False

    def _define(self, node: Node, value: ast.expr | None) -> None:
        match value:
            case ast.Subscript(ast.Name(name), ast.Constant(int(item))) if name in self.nodes:
                whole = self.nodes[name]
                node.op, node.inputs, node.viewed = "getitem", [whole], whole.viewed
                whole.items[item] = node
            case ast.Call(ast.Attribute(attr="control_deps"), [_, ast.Name(name), *args]) if (
                name in self._one_op
            ):
                return self._define(node, _inlined(self._one_op[name], args))
            case ast.Call(function, args, keywords) if node.symbolic is None:
                path = ast.unparse(function).removeprefix("torch.ops.").split(".")
                node.space, node.op, node.overload = [*path, "", ""][:3]
                node.args = tuple(map(self._value, args))
                node.kwargs = {each.arg or "": self._value(each.value) for each in keywords}
                given: list[Any] = []
                fx.node.map_aggregate((node.args, node.kwargs), given.append)
                node.inputs = [x for x in given if isinstance(x, Node) and (x.shape or x.op)]
                if not node.op:
                    node.space, node.op = _op_of_pattern(path[0], node)
                node.is_product = is_product(node.space, node.op)
                if node.op in VIEWS and node.inputs:
                    node.viewed = node.inputs[0].base
        for each in node.inputs:
            each.users.append(node)

    def _value(self, value: ast.expr | None) -> Any:
        match value:
            case ast.Name(name) if name in self.nodes:
                return self.nodes[name].symbolic or self.nodes[name]
            case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
                return tuple(map(self._value, items))
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                return -number
        return ...  # a dtype, a device or the like


def _inlined(subgraph: str, args: list[ast.expr]) -> ast.expr:
    """Return the op that a pass has wrapped in a subgraph, to fix its place in the order."""
    function: Any = ast.parse(subgraph).body[0]
    names = (each.arg for each in function.args.args[1:])
    given = dict(zip(names, map(ast.unparse, args), strict=True))
    call = re.sub(
        r"\w+", lambda word: given.get(word[0], word[0]), ast.unparse(function.body[0].value)
    )
    return ast.parse(call, mode="eval").body


def _op_of_pattern(function: str, node: Node) -> tuple[str, str]:
    """Name the op of a pattern that Inductor lowers whole, and prints as a call of a handler."""
    if "mkldnn_fusion" in function:
        has_strides = any(type(each) is tuple and each for each in node.args)
        return "mkldnn", "_convolution_pointwise" if has_strides else "_linear_pointwise"
    return function, ""


def symbol_values(symbols: dict[str, tuple[int, int | None]], inputs: Any) -> tuple[int, ...]:
    size, places = torch.Tensor.size, symbols.values()
    return tuple([inputs[at] if dim is None else size(inputs[at], dim) for at, dim in places])
