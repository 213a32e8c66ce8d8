"""Finds a compiled graph's Dynamo graph and modules in the Python frames that call it."""

import functools
import re
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from flopsx.capture.compile.graph.owners import IN_OPTIMIZER
from flopsx.capture.modules.contents import CHILDREN_FIELD, children_of

_NUMBERED = re.compile(r"\.(\d\w*)")
_TAIL = re.compile(r"(.*[\])])(.*)", re.DOTALL)


class Origin(NamedTuple):
    graph: fx.GraphModule  # as Dynamo traced it
    args: tuple[Any, ...]
    node_type: type | None  # of the autograd node that will run the backward graph


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_compiled(frame: FrameType) -> bool:
    return "__compiled_fn" in " ".join(frame.f_code.co_names)


def find_origin() -> Origin | None:
    node_type = None
    for frame in _frames():
        if _is_compiled(frame):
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
                return Origin(graph, tuple(frame.f_locals["args"]), node_type)
    return None


def is_in_optimizer() -> bool:
    return any(IN_OPTIMIZER.search(frame.f_code.co_filename) for frame in _frames())


def find_modules(paths: Collection[str]) -> dict[str, nn.Module]:
    """Resolve Dynamo's module paths in this call, since one graph may serve many modules."""
    frame = next(filter(_is_compiled, _frames()), None)
    if frame is None or not paths:
        return {}
    names = {"L": frame.f_locals, "G": frame.f_globals}
    names |= vars(sys.modules["torch._dynamo.guards"])["_get_closure_vars"]()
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
    return compile(start, "<path>", "eval"), tail.split(".")[1:]


def _child(holder: Any, name: str) -> Any:
    child = children_of(holder).get(name) if isinstance(holder, nn.Module) else None
    return getattr(holder, name) if child is None else child


def is_compilers_own(module: nn.Module) -> bool:
    """Whether this is a module that Dynamo made when it split a graph for DDP."""
    if (wrapped := children_of(module).get("_orig_mod")) is not None:
        return is_compilers_own(wrapped)
    is_piece = type(module).__module__ == "torch._dynamo.backends.distributed"
    return is_piece or "compiled_submod_0" in children_of(module)
