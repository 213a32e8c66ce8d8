"""Reads the calls in Inductor's generated Python, and follows the buffers between the calls."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flopsx.capture.compile.graph.listing import SUM_OF_PRODUCTS, is_product
from flopsx.capture.compile.graph.shapes import Shape

_DISPATCHED = ("extern_kernels.", "torch.ops.", "aten.", "_quantized.", "inductor_ops.")
_SIGNATURE = re.compile(r'(?:extern "C"[^(;{]*|@triton\.jit\s+def (\w+))\(([^)]*)\)')
_INDUCTORS_OWN = re.compile(r"(triton|cpp|multi_kernel|cutlass|cuda|rocm|halide|cutedsl)_")
_PARTITION = re.compile(r"self\.partitions\[(\d+)\]")
_TEMPLATE = re.compile(r"(triton_tem|cutlass|cuda|rocm|cutedsl)_")
# Autotuning may choose to run a product as a small graph of its own, as when it splits a long sum.
_PRODUCT_GRAPH = re.compile(r"(decompose_k|contiguous)_(mm|addmm)_")
_TEMPLATE_OP_BY_PARAMETER = {"arg_D": SUM_OF_PRODUCTS, "arg_Q": "flex_attention"}
_CONSTANT = re.compile(r"= None  # device\(.*?\) torch\.(\w+) \((.*?)\)")
_NUMBERED = re.compile(r"buf(\d+)")
_Kind = Literal["op", "fused", "opaque"]


@dataclass(eq=False, slots=True)
class Value:
    """The data that a call left in a buffer, or else a graph input or a constant."""

    call: "Call | None"
    name: str
    shape: Shape | None = None
    item: int | None = None  # the index of this result, if the call has several


class Use(NamedTuple):
    """A buffer as a call reads it, or as the graph returns it."""

    values: tuple[Value, ...]  # several if calls wrote separate parts of the buffer
    shape: Shape | None


@dataclass(eq=False, slots=True)
class Call:
    """An op that passes the dispatcher, a fused op, or opaque code of which nothing is known."""

    kind: _Kind
    name: str
    statement: ast.stmt
    order: int  # buffers are numbered in the order of the graph's nodes
    reads: list[Use] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    updates: list[Value] = field(default_factory=list)  # the graph inputs that the call mutates
    is_template: bool = False  # a fused op that is built around a product
    is_product: bool = False  # only set for a dispatcher op
    template_op: str = ""  # how the name of the template's node starts, if that is known
    claims_ops: bool = False  # a template that runs dispatcher ops, which its own cost covers

    def values_read(self) -> list[Value]:
        return [value for use in self.reads for value in use.values]


@dataclass(eq=False, slots=True)
class _Memory:
    values: tuple[Value, ...] = ()
    is_written: bool = True  # since the memory was allocated, or reused for another buffer
    input: Value | None = None


class _Buffer(NamedTuple):
    memory: _Memory
    shape: Shape | None = None
    is_part: bool = False


class Calls:
    """The calls in generated code. `functions` are the code's entry point and partitions."""

    def __init__(self, source: str) -> None:
        self.all: list[Call] = []
        self.outputs: list[Use | None] = []
        self.partitions: dict[ast.stmt, range] = {}  # call indices, by the invoking statement
        self._lines = source.split("\n")
        self._buffers: dict[str, _Buffer] = {}
        self._lists: dict[str, list[ast.expr]] = {}  # the arguments of subgraphs
        self._parameters: dict[str, list[str]] = {}  # by the name of a fused op
        self._defined: dict[str, ast.FunctionDef] = {}
        for statement in ast.parse(source).body:
            self._define(statement)
        if "call" not in self._defined:
            raise LookupError("its calls are not made from Python")
        self.functions = [self._defined["call"]]
        self._follow(self.functions[0].body, is_entry=True)

    def _define(self, statement: ast.stmt) -> None:
        match statement:
            case ast.FunctionDef(name, args, _, [*_, last]) if "jit" in ast.unparse(last):
                self._parameters[name] = [each.arg for each in args.args]  # an inline Triton kernel
            case ast.FunctionDef(name) if name != "get_raw_stream":
                self._defined[name] = statement
            case ast.ClassDef(body=body):
                for each in body:
                    self._define(each)
            case ast.Assign([ast.Name(name)], ast.Constant(None)):
                if typed := _CONSTANT.search(self._lines[statement.lineno - 1]):
                    self._buffer(name).memory.values[0].shape = Shape(typed[1], typed[2])
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")))):
                texts = (getattr(each, "value", "") for each in ast.walk(statement))
                found = _SIGNATURE.findall("".join(each for each in texts if type(each) is str))
                # Helper functions come after a template, but before any other fused op.
                own = [each for each in found if each[0] in (name, "triton_")] or found
                self._parameters[name] = own[-1][1].split(",") if own else []

    def _follow(self, statements: list[ast.stmt], is_entry: bool) -> None:
        for statement in statements:
            match statement:
                case ast.With(body=body):
                    self._follow(body, is_entry)
                case ast.Return(ast.Tuple(values)) if is_entry:
                    self.outputs = list(map(self._use, values))
                case ast.If() | ast.While() if any(map(self._is_subgraph, ast.walk(statement))):
                    name = "cond" if isinstance(statement, ast.If) else "while_loop"
                    self._add("opaque", name, statement)
                case ast.Expr(ast.Call() as call):
                    self._call(statement, call, None)
                case ast.Assign([ast.Name(name)], ast.List(items)):
                    self._lists[name] = items
                case ast.Assign([ast.Name(name)], value):
                    self._assign(statement, name, value)
                case ast.Assign(
                    [ast.Tuple([ast.Name(result)])], ast.Call(ast.Name(name), [ast.Name(given)])
                ) if _PRODUCT_GRAPH.match(name):
                    graph = ast.Call(ast.Name(name), self._lists[given], [])
                    self._op(statement, f"inductor.{name}", graph, result)
                case ast.Assign(_, ast.Call() as call):
                    self._call(statement, call, None)

    def _is_subgraph(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and getattr(node.func, "id", None) in self._defined

    def _assign(self, statement: ast.stmt, name: str, value: ast.expr) -> None:
        line = self._lines[statement.lineno - 1]
        match value:
            case ast.Call(ast.Name(maker), [ast.Tuple() as sizes, _, ast.Attribute(_, dtype), *_]):
                if maker.startswith("empty_strided"):
                    self._buffers[name] = _Buffer(_Memory((), False), _shape(dtype, sizes))
            case ast.Call(ast.Name("alloc_from_pool"), [_, _, ast.Attribute(_, dtype), sizes, _]):
                self._buffers[name] = _Buffer(_Memory((), False), _shape(dtype, sizes))
            case ast.Subscript(ast.Name(whole), ast.Constant(int(item))):
                for each in self._buffer(whole).memory.values[:1]:
                    self._buffers[name] = _Buffer(_Memory((Value(each.call, name, None, item),)))
            case _ if buffer := self._viewed(value):
                memory = buffer.memory
                if line.endswith("# reuse"):
                    # The old contents matter only to a fused op that updates them in place.
                    memory = _Memory(memory.values if memory.is_written else (), False)
                self._buffers[name] = _Buffer(memory, buffer.shape, line.endswith("# alias"))
            case ast.Call():
                self._call(statement, value, name)

    def _buffer(self, name: str) -> _Buffer:
        if name not in self._buffers:
            given = Value(None, name)
            self._buffers[name] = _Buffer(_Memory((given,), input=given))
        return self._buffers[name]

    def _viewed(self, value: ast.expr) -> _Buffer | None:
        match value:
            case ast.Name(name) if not re.fullmatch(r"(ps|s|u|zuf|(raw_)?stream)\d+", name):
                return self._buffer(name)
            case ast.Call(ast.Name("reinterpret_tensor"), [viewed, sizes, *_]):
                buffer = self._viewed(viewed)
                if buffer and buffer.shape:
                    return buffer._replace(shape=_shape(buffer.shape.dtype, sizes))
                return buffer
        return None

    def _use(self, value: ast.expr) -> Use | None:
        buffer = self._viewed(value)
        return Use(buffer.memory.values, buffer.shape) if buffer else None

    def _call(self, statement: ast.stmt, call: ast.Call, result: str | None) -> None:
        path = ast.unparse(call.func)
        head, _, method = path.partition(".")
        if head in self._parameters or method == "run":
            self._fused(statement, call, head)
        elif path.startswith(_DISPATCHED):
            self._op(statement, path.removeprefix("torch.ops."), call, result)
        elif head in self._buffers and method.endswith("_"):
            call = ast.Call(call.func, [ast.Name(head), *call.args], call.keywords)
            self._op(statement, f"aten.{method}", call, result)
        elif partition := _PARTITION.fullmatch(path):
            self.functions.append(self._defined[f"partition_{partition[1]}"])
            first = len(self.all)
            self._follow(self.functions[-1].body, is_entry=False)
            self.partitions[statement] = range(first, len(self.all))
        elif self._is_subgraph(call):
            self._add("opaque", "invoke_subgraph", statement)

    def _add(self, kind: _Kind, name: str, statement: ast.stmt, *outs: str) -> Call:
        numbers = [int(each[1]) for each in map(_NUMBERED.fullmatch, outs) if each]
        order = max(numbers, default=self.all[-1].order if self.all else 0)
        self.all.append(Call(kind, name, statement, order))
        return self.all[-1]

    def _op(self, statement: ast.stmt, path: str, source: ast.Call, result: str | None) -> None:
        space, name, *_ = path.split(".")
        keywords = {each.arg: each.value for each in source.keywords}
        out = keywords.pop("out", None)
        call = self._add("op", name, statement, result or getattr(out, "id", ""))
        call.template_op = name if name == SUM_OF_PRODUCTS else ""
        if call.template_op or _PRODUCT_GRAPH.match(name):
            call.kind, call.is_template, call.claims_ops = "fused", True, True
        else:
            call.is_product = space == "extern_kernels" or is_product(space, name)
        given = list(_flat([*source.args, *keywords.values()]))
        call.reads = list(filter(None, map(self._use, given)))
        if result:
            call.writes.append(Value(call, result))
            self._buffers[result] = _Buffer(_Memory(tuple(call.writes)))
        elif out and (buffer := self._viewed(out)):
            self._write(call, getattr(out, "id", ""), buffer)
        elif buffer := next(filter(None, map(self._viewed, given)), None):
            call.writes.append(Value(call, "", buffer.shape))
            buffer.memory.values += tuple(call.writes)

    def _fused(self, statement: ast.stmt, launch: ast.Call, name: str) -> None:
        parameters = iter(declared := self._parameters.get(name, []))
        reads, written = [], []
        for argument in launch.args:
            parameter = next(parameters, "")
            if (buffer := self._viewed(argument)) is None:
                continue
            # A template's parameters are not named in_ptr and out_ptr.
            is_new = not buffer.memory.is_written and not parameter.strip().startswith("in_ptr")
            writes = "out_ptr" in parameter or (is_new and "const" not in parameter)
            if buffer.memory.values and (not writes or "in_out_ptr" in parameter):
                reads.append(Use(buffer.memory.values, buffer.shape))
            if writes:
                written.append((getattr(argument, "id", ""), buffer))
        kind: _Kind = "fused" if _INDUCTORS_OWN.match(name) else "opaque"
        call = self._add(kind, name, statement, *(out for out, _ in written))
        call.reads = reads
        for out, buffer in written:
            self._write(call, out, buffer)
        named = any("*" in each and "_ptr" not in each for each in declared)
        call.is_template = named or bool(_TEMPLATE.match(name))
        call.template_op = next(
            filter(None, (_TEMPLATE_OP_BY_PARAMETER.get(x.strip()) for x in declared)), ""
        )

    def _write(self, call: Call, name: str, buffer: _Buffer) -> None:
        memory = buffer.memory
        call.writes.append(Value(call, memory.input.name if memory.input else name, buffer.shape))
        call.updates += [memory.input] if memory.input else []
        kept = memory.values if buffer.is_part and memory.is_written else ()
        memory.values, memory.is_written = (*kept, call.writes[-1]), True


def _shape(dtype: str, sizes: ast.expr) -> Shape:
    return Shape(dtype, ", ".join(map(ast.unparse, getattr(sizes, "elts", ()))))


def _flat(values: list[ast.expr]) -> Iterator[ast.expr]:
    for value in values:
        if isinstance(value, ast.List | ast.Tuple):
            yield from _flat(value.elts)
        else:
            yield value
