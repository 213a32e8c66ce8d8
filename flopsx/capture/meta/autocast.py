"""Applies autocast's rules to meta tensors, which autocast itself ignores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These lists repeat autocast's rules for the ops that models use.
_PRODUCTS = """
    linear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm einsum prelu conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
    multi_head_attention_forward _grouped_mm grouped_mm
"""
_LOSSES = "cross_entropy nll_loss mse_loss l1_loss kl_div binary_cross_entropy_with_logits"
_DELICATE = """
    layer_norm group_norm softmax log_softmax softplus pow __pow__ exp log rsqrt reciprocal sum
    cumsum prod norm normalize cosine_similarity interpolate
"""
LOW_PRECISION_OPS = frozenset(_PRODUCTS.split())
_RAISED = {"cuda": frozenset(f"{_LOSSES} {_DELICATE}".split()), "cpu": frozenset(_LOSSES.split())}


class MetaAutocast(TorchFunctionMode):
    """Follows the thread's autocast settings, and caches the casts of weights while it lives."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        device = next(filter(torch.is_autocast_enabled, _RAISED), None)
        if device and (name in LOW_PRECISION_OPS or name in _RAISED[device]):
            dtype = torch.get_autocast_dtype(device) if name in LOW_PRECISION_OPS else torch.float32
            args = [self._cast(each, dtype) for each in args]
            kwargs = {key: self._cast(each, dtype) for key, each in kwargs.items()}
        return function(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not (isinstance(value, Tensor) and value.is_meta) or value.dtype == dtype:
            return value
        if not value.is_floating_point() or value.dtype == torch.float64:
            return value
        is_weight = value.is_leaf and value.requires_grad and value.dtype == torch.float32
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return value.to(dtype)
        if value not in self._weights:
            self._weights[value] = value.to(dtype)
        return self._weights[value]
