"""Keeps torch.compile out of flopsx's own Python code."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Keep torch.compile from compiling this function and everything that it calls."""
    return _skip(function, eval_frame._FrameAction.SKIP)


def only_callees_compiled(function: _Function) -> _Function:
    """Keep torch.compile from compiling this function, but not the user's code that it calls."""
    return _skip(function, eval_frame._FrameAction.DEFAULT)


def _skip(function: _Function, callees: Any) -> _Function:
    # torch.compiler.disable() would import all of torch._dynamo, and break any graph that calls it.
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def breaks_graphs(function: _Function) -> _Function:
    """Make torch.compile end its graph at a call of this function, and run the call eagerly."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled(function)


def runs_while_tracing(function: _Function) -> _Function:
    """Make torch.compile call this function while tracing, and treat its result as a constant."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def current_tracer() -> Any:
    """Return Dynamo's tracer of the outermost frame. This raises if nothing is being traced."""
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()


def is_tracing_whole_graph() -> bool:
    """Whether a break in the graph that is being traced would be an error, as under fullgraph."""
    try:
        tracer = current_tracer()
        return bool(tracer.one_graph or tracer.error_on_graph_break)
    except (KeyError, AttributeError):
        return False
