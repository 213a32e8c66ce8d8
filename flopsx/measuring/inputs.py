"""Prepares the inputs for a model that flopsx calls itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from flopsx.capture.steps.batches import takes_tokens


def function_of(model: nn.Module, method: str | None) -> Callable[..., Any]:
    if method is None or method == "forward":
        return model
    if not isinstance(method, str):
        raise TypeError(f"method must be a method's name, not {type(method).__name__}")
    function: Callable[..., Any] | None = getattr(model, method, None)
    if not callable(function):
        raise ValueError(f"{type(model).__name__} has no method named {method!r}")
    return function


def inputs_of(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, shape: Sequence[int] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    # A named tuple, such as a PackedSequence, is one argument.
    positional = tuple(args) if type(args) in (tuple, list) else (args,)
    if shape is not None:
        if positional:
            raise ValueError("pass args or input_shape, not both")
        positional = (_made_up_input(model, shape),)
    return positional, dict(kwargs or {})


def _made_up_input(model: nn.Module, shape: Sequence[int]) -> torch.Tensor:
    if not isinstance(shape, Sequence) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError(
            f"input_shape must be a sequence of sizes, such as (1, 128), not {shape!r}"
        )
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    if takes_tokens(model):
        return torch.zeros(tuple(shape), dtype=torch.long, device=weight.device)
    return torch.ones(tuple(shape), dtype=weight.dtype, device=weight.device)


def fresh_copies(inputs: Any) -> Any:
    """The model may write to its inputs, and backward must not reach the user's own graph."""
    copies: dict[int, torch.Tensor] = {}  # attention takes a faster path if query is key

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            copies[id(tensor)] = leaf if tensor.is_leaf else leaf.clone()
        return copies[id(tensor)]

    return pytree.tree_map_only(torch.Tensor, copy, inputs)
