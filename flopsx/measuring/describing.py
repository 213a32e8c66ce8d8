"""Describes the arguments that a model is called with."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from flopsx.result.environment import Call
from flopsx.units import describe_shapes

_MOST_ARGUMENTS = 8
_MOST_ITEMS = 3
_DEEPEST = 2


def describe_call(
    model: nn.Module,
    method: str | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
) -> Call:
    name = type(getattr(model, "_orig_mod", model)).__name__ + (f".{method}" if method else "")
    arguments = _items([*((None, each) for each in args), *kwargs.items()], _MOST_ARGUMENTS, 0)
    modes = {bool(getattr(module, "training", False)) for module in model.modules()}
    mode = "mixed" if len(modes) > 1 else "train" if True in modes else "eval"
    return Call(f"{name}({arguments})", mode, bool(backward))


def _items(pairs: Iterable[tuple[Any, Any]], most: int, depth: int) -> str:
    texts = [
        (f"{key}=" if isinstance(key, str) else "") + _value(value, depth)
        for key, value in islice(pairs, most + 1)
    ]
    return ", ".join(texts[:most] + ["…"] * (len(texts) > most))


def _value(value: Any, depth: int) -> str:
    """A string is given by its type alone: it may be private, and a profile gets shared."""
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else describe_shapes((tuple(value.shape),))
        return f"{shape} {str(value.dtype).removeprefix('torch.')}"
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 1e18):
        return repr(value)
    if depth < _DEEPEST and isinstance(value, tuple | list):
        return f"({_items(((None, each) for each in value), _MOST_ITEMS, depth + 1)})"
    if depth < _DEEPEST and isinstance(value, Mapping):
        return f"{{{_items(value.items(), _MOST_ITEMS, depth + 1)}}}"
    return type(value).__name__
