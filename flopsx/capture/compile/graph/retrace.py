"""Traces Dynamo's graph once more, down to the ops that Inductor was given.

Only Dynamo's graph knows the modules, and the graph that tied them to those ops is gone after a
compile, or was never made if the cache was hit. Nothing is lowered, and no real tensor is touched.
"""

import contextlib
import functools
import importlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import fx, nn

from flopsx.capture.compile.graph.isolation import isolated
from flopsx.capture.compile.graph.settings import Settings
from flopsx.capture.meta.autocast import LOW_PRECISION_OPS
from flopsx.capture.modules.contents import CHILDREN_FIELD, PARAMETERS_FIELD
from flopsx.capture.native import native

_CHILD = re.compile(rf"\.{CHILDREN_FIELD}\['([^']*)'\]")
_PARAMETER = re.compile(rf"(.*)\.{PARAMETERS_FIELD}\['[^']*'\]")


class _TracingDone(BaseException):
    """Carries the traced graph out, past the compiler's own exception handlers."""


def retrace(
    graph: fx.GraphModule, args: Sequence[Any], has_backward: bool, settings: Settings
) -> fx.Graph:
    """Trace the graph to ATen ops, including the backward pass if `has_backward` is set."""
    # A new thread has none of the caller's modes, hooks or dispatch keys.
    lock = importlib.import_module("torch._dynamo.convert_frame").compile_lock
    trace = functools.partial(_trace, graph, args, has_backward, settings)
    with lock, ThreadPoolExecutor(1, "flopsx") as thread:
        return thread.submit(native.call_muted, trace).result()


def _trace(
    graph: fx.GraphModule, args: Sequence[Any], has_backward: bool, settings: Settings
) -> fx.Graph:
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._guards import TracingContext, tracing
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def take(traced: fx.GraphModule, *_: Any, **__: Any) -> Any:
        raise _TracingDone(traced.graph)

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    settings.select_devices()
    with (
        isolated(settings.read_option),
        torch.set_grad_enabled(has_backward),
        tracing(TracingContext(mode)),
        _autocast_of(graph),
    ):
        fakes = [mode.from_tensor(each) if torch.is_tensor(each) else each for each in args]
        try:
            aot_module_simplified(
                graph,
                fakes,
                fw_compiler=take,  # type: ignore[arg-type]
                partition_fn=take,
                decompositions=select_decomp_table(),
                keep_inference_input_mutations=True,
                ignore_shape_env=True,
            )
        except _TracingDone as traced:
            return cast(fx.Graph, traced.args[0])
    raise LookupError("tracing produced no graph")


def _autocast_of(graph: fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Infer the autocast context from the graph, since autocast is off while compiled code runs."""
    for node in nodes_of(graph):
        result = node.meta.get("example_value")
        name = getattr(node.target, "__name__", node.target)
        if name in LOW_PRECISION_OPS and torch.is_tensor(result):
            given = (each.meta.get("example_value") for each in node.all_input_nodes)
            if result.itemsize == 2 and torch.float32 in (getattr(x, "dtype", 0) for x in given):
                return torch.autocast(result.device.type, result.dtype)
    return contextlib.nullcontext()


def holders_of(graph: fx.GraphModule, args: Sequence[Any]) -> list[str | None]:
    """For each input of Dynamo's graph, return the path of its module if the input is a weight."""
    holders: list[str | None] = []
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), args, strict=False):
        found = _PARAMETER.fullmatch(source_of(node))
        is_weight = type(value) is nn.Parameter and value.dim() > 1
        holders.append(found[1] if found and is_weight else None)
    return holders


def source_of(node: fx.Node) -> str:
    """Return the path of an input of Dynamo's graph, with children written as attributes."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return _CHILD.sub(r".\1", name)


def nodes_of(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes of the graph and of its subgraphs."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            yield from module.graph.nodes
