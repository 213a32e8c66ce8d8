"""Makes the meta device choose dtypes and op implementations as the planned device would."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from flopsx.planning.request import Request

# Autocast ignores meta tensors. These lists repeat its rules for the ops that models use.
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
_LOWERED = frozenset(_PRODUCTS.split())
_RAISED_ON_CPU = frozenset(_LOSSES.split())
_RAISED_ON_GPU = _RAISED_ON_CPU | frozenset(_DELICATE.split())


def emulate_device(request: Request) -> contextlib.AbstractContextManager[Any]:
    # A pass without autocast or an optimizer runs unchanged, and so has the counts of measure().
    is_needed = request.autocast or request.optimizer
    return DeviceEmulation(request) if is_needed else contextlib.nullcontext()


class DeviceEmulation(TorchFunctionMode):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self._low = getattr(torch, request.autocast) if request.autocast else None
        self._on_cpu = request.on_cpu
        self._raised = _RAISED_ON_CPU if request.on_cpu else _RAISED_ON_GPU
        self._weights: dict[Tensor, Tensor] | None = {}

    def end_forward(self) -> None:
        """Frees the cached casts of the weights, as autocast does when its block ends."""
        self._weights = None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if self._low and (name in _LOWERED or name in self._raised):
            dtype = self._low if name in _LOWERED else torch.float32
            args = [self._cast(each, dtype) for each in args]
            kwargs = {key: self._cast(each, dtype) for key, each in kwargs.items()}
        if function is nn.functional.dropout and not self._on_cpu:
            return _fused_dropout(*args, **kwargs)
        if name == "scaled_dot_product_attention" and self._on_cpu and _is_unfused(kwargs):
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor) or value.dtype == dtype:
            return value
        if value.dtype not in (torch.float32, self._low):
            return value
        is_weight = value.is_leaf and value.requires_grad and dtype == self._low
        if self._weights is None or not is_weight:
            return value.to(dtype)
        if value not in self._weights:
            self._weights[value] = value.to(dtype)
        return self._weights[value]


def _is_unfused(options: Mapping[str, Any]) -> bool:
    """Whether attention runs unfused on a CPU: with dropout, or a mask that needs a gradient."""
    mask = options.get("attn_mask")
    return bool(options.get("dropout_p")) or (mask is not None and mask.requires_grad)


def _fused_dropout(
    inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Runs dropout as a GPU does, with a mask of one byte per element instead of a float."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(inputs, p, True)[0]
    return nn.functional.dropout(inputs, p, training, inplace)
