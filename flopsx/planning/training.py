"""Runs one pass or one training step on the meta device, and tracks its memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flopsx.capture.modules.contents import tensors_in
from flopsx.facade import Profile
from flopsx.planning.adapters import add_adapters
from flopsx.planning.device_emulation import emulate_device
from flopsx.planning.optimizer import Fused
from flopsx.planning.request import Request
from flopsx.planning.strategies.data_parallel import parallel_for
from flopsx.profiler import Profiler


def run_step(
    model: nn.Module, make_inputs: Callable[[], Mapping[str, Any]], request: Request
) -> Profile:
    """Profiles one step. This changes the model, which cannot be used for another run."""
    model.train(request.train)
    if request.lora:
        is_cast = request.is_sharded and request.is_mixed
        dtype = next(model.parameters()).dtype if is_cast else torch.float32
        add_adapters(model, request.lora, dtype)
    if request.checkpoint:
        _checkpoint(model)
    parallel, optimizer = parallel_for(model, request), None
    with torch.set_grad_enabled(request.train), Profiler(model, skip=1, memory=True) as profiler:
        # These are made in the skipped step, so that they add memory but no ops.
        inputs = make_inputs()
        if request.optimizer:
            optimizer = Fused(model.parameters(), request.optimizer, parallel.stored)
        profiler.step()

        with emulate_device(request) as device:
            parallel.before_forward()
            roots = _roots(model(**inputs), request.train)
            if device:
                device.end_forward()
            if request.train:
                parallel.before_backward()
                # Given tensors, backward() would turn off the emulation, which checkpoints need.
                edges = [torch.autograd.graph.get_gradient_edge(root) for root in roots]
                torch.autograd.backward(edges, [torch.ones_like(root) for root in roots])
                del edges
        del roots
        parallel.after_backward()
        if optimizer:
            optimizer.step()
        profiler.step()
    return parallel.finish(profiler.result())


def _roots(output: Any, train: bool) -> list[Tensor]:
    """Returns the tensors to run backward from: only the loss if there is one, as in training."""
    if isinstance(output, Mapping):
        output = list(output.values()) if output.get("loss") is None else output["loss"]
    roots = [each for each in tensors_in(output) if each.requires_grad]
    if train and not roots:
        raise ValueError("nothing that the model returned needs a gradient")
    return roots


def _checkpoint(model: Any) -> None:
    if hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()
    elif getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    else:
        raise ValueError(f"--checkpoint does not apply: {type(model).__name__} does not support it")
