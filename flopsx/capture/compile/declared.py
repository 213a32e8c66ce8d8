"""Remembers the costs that regions declare in code that torch.compile traces.

A region leaves nothing in the graph. So while Dynamo traces it, and whether or not a profile runs,
its cost is read from the tracer's state, in a way that adds no guard and no input to the graph.
"""

import weakref
from typing import Any, NamedTuple

from flopsx.capture.compile.graph.callers import GRAPH_PREFIX, calling_names, evaluate
from flopsx.capture.compile.graph.listing import Stack, stack_of
from flopsx.capture.compile.graph.shapes import Sizes
from flopsx.capture.formulas import Counts, to_counts
from flopsx.capture.probe.dynamo import current_tracer, runs_while_tracing

_AMOUNTS = ("macs", "flops", "bytes")


class _Value(NamedTuple):
    """An expression, and for each of its symbols a path that starts in the calling frame."""

    expression: str
    paths: dict[str, str]

    def read(self, names: dict[str, Any]) -> Any:
        symbols = {symbol: evaluate(path, names) for symbol, path in self.paths.items()}
        if (values := Sizes(symbols).of(self.expression)) is None:
            raise LookupError(self.expression)
        return values[0]


class Declaration(NamedTuple):
    """One entry of a region. `values` are its name and amounts, or None if they cannot be known."""

    stack: Stack
    values: tuple[_Value, ...] | None

    def read(self) -> tuple[str, Counts]:
        """Return the name and the cost for the call of the graph that is under way."""
        if self.values is None:
            raise LookupError("the cost is unknown")
        names = calling_names() if any(each.paths for each in self.values) else {}
        name, *amounts = (each.read(names) for each in self.values)
        return name, to_counts(dict(zip(_AMOUNTS, amounts, strict=True)))


class GraphDeclarations(NamedTuple):
    """The declarations in one graph, which Dynamo stores in `globals` under one of `names`.

    `names` is Dynamo's own set, which gets the graph's name only when the compile ends.
    """

    globals: dict[str, Any]
    declarations: list[Declaration]
    names: set[str]


# By the id() of Dynamo's set of names. Entries whose code has been freed go when another is added.
_traced: dict[int, tuple["weakref.ref[Any]", GraphDeclarations]] = {}


def traced_graphs() -> list[GraphDeclarations]:
    return [traced for _, traced in list(_traced.values())]


def declarations_of(output: Any) -> list[Declaration]:
    """Return the declarations in the graph that this `OutputGraph` of Dynamo's has built."""
    found = _traced.get(id(output.installed_globals))
    return found[1].declarations if found else []


@runs_while_tracing
def note_traced_region() -> None:
    """Record the locals `name`, `macs`, `flops` and `moved` of the caller that Dynamo is tracing.

    As arguments, sizes that are symbolic would break the graph.
    """
    try:
        output = current_tracer().output
        if declaration := _declaration(output):
            _entry_of(output).declarations.append(declaration)
    except (KeyError, AttributeError):  # torch has moved them, and the compile must not fail
        pass


def _declaration(output: Any) -> Declaration | None:
    caller = output.current_tx
    stack = stack_of(caller.nn_module_stack)
    variables = [caller.symbolic_locals[each] for each in ("name", "macs", "flops", "moved")]
    try:
        if not any(map(_may_be_positive, variables[1:])):
            return None
        # A subgraph may run in the backward pass, several times, or not at all.
        is_once = output.current_tracer.parent is None
        return Declaration(
            stack, tuple(_value_of(x, output) for x in variables) if is_once else None
        )
    except Exception:  # such as a size that depends on data
        return Declaration(stack, None)


def _is_unread(variable: Any) -> bool:
    """Whether Dynamo has yet to look at this variable. Looking would add a guard on its value."""
    return not variable.is_realized()


def _may_be_positive(variable: Any) -> bool:
    if _is_unread(variable):
        return bool(variable.peek_value())
    return not variable.is_python_constant() or bool(variable.as_python_constant())


def _value_of(variable: Any, output: Any) -> _Value:
    if _is_unread(variable):
        return _Value("value", {"value": variable.original_source().name})
    if variable.is_python_constant():
        return _Value(repr(variable.as_python_constant()), {})
    expression = variable.sym_num.node.expr
    sources = output.shape_env.var_to_sources
    paths = {str(each): sources[each][0].name for each in expression.free_symbols}
    return _Value(str(expression), paths)


def _entry_of(output: Any) -> GraphDeclarations:
    names = output.installed_globals
    if id(names) not in _traced:
        for key, (builder, traced) in list(_traced.items()):
            if builder() is None and not any(map(traced.globals.__contains__, graph_names(traced))):
                del _traced[key]
        _traced[id(names)] = weakref.ref(output), GraphDeclarations(output.global_scope, [], names)
    return _traced[id(names)][1]


def graph_names(traced: GraphDeclarations) -> list[str]:
    return [name for name in list(traced.names) if name.startswith(GRAPH_PREFIX)]
