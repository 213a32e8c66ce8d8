"""Finds the packed weights of TorchScript modules, and their ops that bypass the dispatcher."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# The oneDNN ops that optimize_for_inference inserts, and the fused ops of TorchScript's fusers.
_HIDDEN_OPS = (
    "prim::mkldnn_convolution",
    "prim::MKLDNNScalarMul",
    "prim::MKLDNNScalarMul_",
    *(
        f"prim::MKLDNN{name}{in_place}"
        for name in ("Clamp", "HardSigmoid", "HardSwish", "HardTanh", "LayerNorm")
        for in_place in ("", "_")
    ),
    "prim::CudaFusionGroup",
    "prim::FusionGroup",
    "prim::TensorExprDynamicGroup",
    "prim::TensorExprGroup",
    "prim::oneDNNFusionGroup",
)
_CLASSES = "__torch__.torch.classes."
_UNPACKABLE = tuple(
    f"quantized.{kind}PackedParamsBase" for kind in ("Linear", "Conv2d", "Conv3d", "Embedding")
)


def hidden_ops(module: torch.jit.ScriptModule) -> set[str]:
    """Search the module's own methods. Fused ops appear only once a method has run twice."""
    compiled: Any = module._c
    found: set[str] = set()
    for name in compiled._method_names():
        found.update(_ops_in(compiled._get_method(name).graph))
    with contextlib.suppress(RuntimeError):  # there is no state until forward has been optimized
        found.update(_ops_run_by(compiled.get_debug_state()))
    return found


def _ops_in(graph: Any) -> Iterator[str]:
    return (kind for kind in _HIDDEN_OPS if graph.findNode(kind) is not None)


def _ops_run_by(executor: Any) -> Iterator[str]:
    """The parts of a graph that need gradients have executors of their own."""
    for plan in executor.execution_plans.values():
        yield from _ops_in(plan.graph)
        for inner in plan.code.differentiable_op_executor_states():
            yield from _ops_run_by(inner)


def packed_tensors(module: Any) -> Iterator[Any]:
    """Yield the weights and biases in the opaque objects of a scripted quantized layer."""
    for name, (kind, _) in sorted(module._concrete_type.get_attributes().items()):
        class_name = str(kind).removeprefix(_CLASSES)
        if class_name in _UNPACKABLE:
            unpacked = module._c.getattr(name).unpack()
            yield from unpacked if isinstance(unpacked, tuple) else (unpacked,)
        elif class_name == "rnn.CellParamsBase":
            (*_, layers), _ = module._c.getattr(name).__getstate__()
            for layer in layers:
                yield from layer.unpack()
        elif class_name == "sparse.LinearPackedParamsBase":
            yield from torch.ops.sparse.qlinear_unpack(module._c.getattr(name))
