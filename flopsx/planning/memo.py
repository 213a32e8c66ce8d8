"""Caches the results of ops on the meta device, which are slow and see few distinct sizes."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

# Each of these ops returns one new tensor, and has no side effect.
_OPS = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor mul.Scalar div.Scalar neg pow.Tensor_Scalar rsqrt
    silu gelu gelu_backward sigmoid tanh mean.dim sum.dim_IntList cat slice_backward mm addmm bmm
"""


@contextlib.contextmanager
def cached_meta_ops() -> Iterator[None]:
    """Caches the results of those `_OPS` whose meta implementation is written in Python."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when an implementation is replaced
            for name, _, overload in (each.partition(".") for each in _OPS.split()):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if function := op.py_kernels.get(torch.DispatchKey.Meta):
                    library.impl(op, _remembering(function), "Meta", allow_override=True)
        yield
    finally:
        library._destroy()


def _remembering(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    known: dict[Hashable, tuple[Any, Any, torch.dtype]] = {}

    def run(*args: Any, **kwargs: Any) -> Tensor:
        key = _key((args, tuple(kwargs.items())))
        if key not in known:
            result = function(*args, **kwargs)
            known[key] = result.shape, result.stride(), result.dtype
            return result
        shape, strides, dtype = known[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    return run


def _key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value
