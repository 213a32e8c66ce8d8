"""Finds a compiled graph's Dynamo graph and modules in the Python frames that call it."""

import functools
import re
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn

from flopsx.capture.compile.graph.retrace import nodes_of
from flopsx.capture.modules.contents import CHILDREN_FIELD, children_of
from flopsx.capture.native import native
from flopsx.capture.probe.frames import calling_frames

GRAPH_PREFIX = "__compiled_fn"  # of the globals through which Dynamo's code calls its graphs
IN_OPTIMIZER = re.compile(r"torch[/\\]optim[/\\](?!swa_utils|lr_sched)")
_NUMBERED = re.compile(r"\.(\d\w*)")
_TAIL = re.compile(r"(.*[\])])(.*)", re.DOTALL)


def _calls_dynamo_graph(frame: FrameType) -> bool:
    return GRAPH_PREFIX in " ".join(frame.f_code.co_names)


def find_origin() -> tuple[fx.GraphModule, tuple[Any, ...], type | None] | None:
    """Return Dynamo's graph, its arguments, and the type of its backward autograd node, if any."""
    node_type = None
    for frame in calling_frames():
        if _calls_dynamo_graph(frame):
            break
        names = frame.f_code.co_varnames + frame.f_code.co_freevars
        if names[:1] == ("ctx",):
            node = frame.f_locals.get("ctx")
            is_node = isinstance(node, torch.autograd.function.BackwardCFunction)
            node_type = node_type or (type(node) if is_node else None)
        elif "fn" in names and "args" in names:
            # AOTAutograd copies the graph's bound methods onto the function that it compiles.
            method = getattr(frame.f_locals.get("fn"), "named_parameters", None)
            if isinstance(graph := getattr(method, "__self__", None), fx.GraphModule):
                return graph, tuple(frame.f_locals["args"]), node_type
    return None


def compile_options() -> dict[str, Any]:
    """Return Inductor's options as the innermost torch.compile() in progress was given them."""
    wrappers = (frame for frame in calling_frames() if frame.f_code.co_name == "compile_wrapper")
    context = next((frame.f_locals.get("self") for frame in wrappers), None)
    return getattr(context, "compiler_config", None) or {}


def is_optimizer_step(graph: fx.GraphModule) -> bool:
    files = [frame.f_code.co_filename for frame in calling_frames()]
    traces = [node.meta.get("stack_trace") or "" for node in nodes_of(graph)]
    return any(map(IN_OPTIMIZER.search, files + traces))


def is_in_module_call() -> bool:
    """Whether a module call is in progress on this thread, in an observed step or any other."""
    code = nn.Module._wrapped_call_impl.__code__
    return native.is_in_module() or any(frame.f_code is code for frame in calling_frames())


def calling_names() -> dict[str, Any]:
    """Return the names that Dynamo's paths start from, for the frame that calls the graph."""
    frame = next(filter(_calls_dynamo_graph, calling_frames()), None)
    if frame is None:
        return {}
    names = {"L": frame.f_locals, "G": frame.f_globals}
    return names | dict(vars(sys.modules["torch._dynamo.guards"])["_get_closure_vars"]())


def evaluate(source: str, names: dict[str, Any]) -> Any:
    """Return the value that one of Dynamo's sources has in this call."""
    return eval(_compiled(source), names)


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> CodeType:
    return compile(source, "<path>", "eval")


def find_modules(paths: Collection[str]) -> dict[str, nn.Module]:
    """Look up Dynamo's module paths in the calling frame, since a graph may serve many models."""
    names = calling_names() if paths else {}
    found = {}
    for path in paths:
        try:
            start, attributes = _parsed(path)
            module = functools.reduce(_child, attributes, eval(start, names))
        except Exception:  # evaluating the user's attributes can raise anything
            continue
        if isinstance(module, nn.Module):
            found[path] = module
    return found


@functools.lru_cache(maxsize=4096)
def _parsed(path: str) -> tuple[CodeType, list[str]]:
    head, tail = _TAIL.findall(path)[0]
    start = _NUMBERED.sub(rf".{CHILDREN_FIELD}['\1']", head)
    return _compiled(start), tail.split(".")[1:]


def _child(holder: Any, name: str) -> Any:
    child = children_of(holder).get(name) if isinstance(holder, nn.Module) else None
    return getattr(holder, name) if child is None else child


def _is_autograds_graph(value: object) -> bool:
    return isinstance(value, fx.GraphModule) and type(value).__name__.startswith("CompiledAutograd")


def is_in_compiled_autograd() -> bool:
    """Whether the graph that is being called is a backward pass, or a part of one."""
    return _is_autograds_graph(calling_names().get("L", {}).get("self"))


def is_compilers_own(module: nn.Module) -> bool:
    """Whether this is a module that Dynamo made for compiled autograd, or to split for DDP."""
    if (wrapped := children_of(module).get("_orig_mod")) is not None:
        return is_compilers_own(wrapped)
    if _is_autograds_graph(module):
        return True
    is_piece = type(module).__module__ == "torch._dynamo.backends.distributed"
    return is_piece or "compiled_submod_0" in children_of(module)
