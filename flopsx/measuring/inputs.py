"""Prepares the inputs for a model that flopsx calls itself."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from flopsx.capture.steps.batches import takes_tokens

# Other threads and processes wait on the objects of these packages, so a copy would be of no use.
_CHANNELS = {"queue", "threading", "multiprocessing", "concurrent", "asyncio"}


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
    """The model may write to its inputs, and backward must not reach the user's own graph.

    `copy.deepcopy` would not do: it copies modules, and refuses a whole cache for one lock or one
    tensor with a graph. Here only the part that cannot be copied is shared.
    """
    # Objects that were one stay one. For example, attention takes a faster path if query is key.
    copies: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id stays in use
    shallow: list[Any] = []

    def copy_of(value: Any) -> Any:
        if id(value) not in copies:
            if isinstance(value, torch.Tensor):
                leaf = value.detach().clone().requires_grad_(value.requires_grad)
                made = leaf if value.is_leaf else leaf.clone()
            elif isinstance(value, tuple):
                made = _copy_of_tuple(value, copy_of)
            elif (made := _shallow_copy(value)) is not value:
                shallow.append(made)
            copies[id(value)] = value, made
        return copies[id(value)][1]

    result = copy_of(inputs)
    while shallow:
        _replace_parts(shallow.pop(), copy_of)
    copies.clear()  # it is in a cycle with copy_of(), and would keep the tensors until a collection
    return result


def _copy_of_tuple(value: tuple[Any, ...], copy_of: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Size):
        return value
    return pytree.tree_map_only(
        lambda part: part is not value, copy_of, value, is_leaf=lambda part: part is not value
    )


def _shallow_copy(value: Any) -> Any:
    """Return the value itself if its identity matters, or if it holds a resource."""
    kind = type(value)
    if kind is object or issubclass(kind, nn.Module) or hasattr(kind, "__del__"):
        return value
    if any(str(base.__module__).partition(".")[0] in _CHANNELS for base in kind.__mro__):
        return value
    try:
        made = copy.copy(value)
        if made is not value and getattr(made, "__dict__", 0) is getattr(value, "__dict__", 1):
            object.__setattr__(made, "__dict__", dict(vars(value)))
    except Exception:
        return value
    return made


def _replace_parts(holder: Any, copy_of: Callable[[Any], Any]) -> None:
    """The base classes' methods are used, since a subclass may be frozen."""
    for items in (holder, getattr(holder, "__dict__", None)):
        if isinstance(items, dict):
            for key, part in list(dict.items(items)):
                dict.__setitem__(items, key, copy_of(part))
    if isinstance(holder, list | deque):
        base: Any = list if isinstance(holder, list) else deque
        for index, part in enumerate(list(holder)):
            base.__setitem__(holder, index, copy_of(part))
    for kind in type(holder).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    slot.__set__(holder, copy_of(slot.__get__(holder)))
