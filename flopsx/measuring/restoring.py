"""Runs a model, and then restores its mode, buffers, gradients and the random state."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.modules.contents import buffers_of, set_buffer

_Result = TypeVar("_Result")

# Each function is added before the change that it undoes, and may be run twice.
Undo = list[Callable[[], object]]


def run_restored(model: nn.Module, work: Callable[[Undo], _Result]) -> _Result:
    """Call `work`, which may add to the undo list. A Ctrl-C while undoing does not cut it short."""
    undo: Undo = []
    try:
        _keep_modes(model, undo)
        _keep_buffers(model, undo)
        _keep_gradients(model, undo)
        _keep_random_state(undo)
        result = work(undo)
        _run(undo)
    except BaseException:
        _run(undo)
        raise
    return result


def _run(undo: Undo) -> None:
    while undo:
        undo[-1]()
        undo.pop()


def _keep_modes(model: nn.Module, undo: Undo) -> None:
    undo.append(partial(torch._C._set_grad_enabled, torch.is_grad_enabled()))
    for module in model.modules():
        if hasattr(module, "training"):  # a frozen TorchScript module has no mode
            undo.append(partial(setattr, module, "training", module.training))


def _keep_buffers(model: nn.Module, undo: Undo) -> None:
    """The model runs on copies. Writing values back would spoil a graph that saved them."""
    copies: dict[int, torch.Tensor] = {}

    def replace(names: list[str], module: nn.Module, *_: Any) -> None:
        for name, buffer in buffers_of(module).items():
            if name not in names or (buffer is not None and nn.parameter.is_lazy(buffer)):
                continue
            names.remove(name)
            undo.append(partial(set_buffer, module, name, buffer))
            if buffer is not None:
                if id(buffer) not in copies:
                    copy = buffer.detach().clone().requires_grad_(buffer.requires_grad)
                    copies[id(buffer)] = copy
                set_buffer(module, name, copies[id(buffer)])

    for module in list(model.modules()):
        names = list(buffers_of(module))
        replace(names, module)
        if names:  # these buffers are lazy, and an earlier hook initializes them
            hook = partial(replace, names)
            undo.append(partial(_remove_hook, module, hook))
            module.register_forward_pre_hook(hook)


def _remove_hook(module: nn.Module, hook: object) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


def _keep_gradients(model: nn.Module, undo: Undo) -> None:
    gradients = {parameter: parameter.grad for parameter in model.parameters()}

    def put_back() -> None:
        for parameter in model.parameters():
            parameter.grad = gradients.get(parameter)

    undo.append(put_back)
    clear_gradients(model)


def clear_gradients(model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.grad = None


def _keep_random_state(undo: Undo) -> None:
    undo.append(partial(random.setstate, random.getstate()))
    undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
    if numpy := sys.modules.get("numpy"):
        undo.append(partial(numpy.random.set_state, numpy.random.get_state()))
    if device_type := accelerator_type():
        backend = getattr(torch, device_type)
        for index in range(backend.device_count()):
            undo.append(partial(backend.set_rng_state, backend.get_rng_state(index), index))
