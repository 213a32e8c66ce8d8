"""Turns a freshly built model into one GPU's part of a planned job."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from flopsx.capture.meta.tensors import call_unobserved
from flopsx.facade import Profile
from flopsx.planning.configs import ModelBuilder
from flopsx.planning.known_values import KnownValues
from flopsx.planning.request import Request
from flopsx.planning.strategies.expert_parallel import split_experts
from flopsx.planning.strategies.pipeline import Cut, cut_out
from flopsx.planning.strategies.tensor_parallel import split_tensors
from flopsx.planning.strategies.traffic import Traffic
from flopsx.planning.techniques import attention
from flopsx.planning.techniques.adapters import add_adapters
from flopsx.planning.techniques.fusion import Fusion
from flopsx.planning.techniques.losses import replace_loss
from flopsx.planning.techniques.quantization import quantize, with_packed_products


class PreparedModel:
    """A model on the meta device, changed to be one GPU's part of the request.

    `reads_values` is for a model that has failed without them, since they slow down a run.
    """

    def __init__(
        self,
        source: ModelBuilder,
        request: Request,
        cut: Cut | None = None,
        reads_values: bool = False,
    ) -> None:
        self.request, self.cut, self._source = request, cut, source
        self.model: Any = source.build(request).train(request.train)
        model = self.model
        self._values = KnownValues() if reads_values else None
        self.traffic = Traffic(model)
        self._attention = self._replaced_attention()
        if cut:
            cut_out(model, cut)
        if request.tp > 1:
            split_tensors(model, request, self.traffic)
        if request.ep > 1:
            split_experts(model, request.ep, self.traffic)
        replace_loss(model, request, self.traffic)
        if request.lora:
            is_cast = request.has_master
            add_adapters(model, request.lora, self.dtype if is_cast else torch.float32)
        self.scheme = source.quantization(request)
        self._packed = quantize(model, self.scheme) if self.scheme else {}
        if request.checkpoint:
            _checkpoint(model)
        self._fusion = Fusion(model, self.traffic) if request.compile else None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = next(self.model.parameters(), torch.empty(0)).dtype
        return dtype

    def inputs(self) -> dict[str, Any]:
        with torch.device("meta"):
            inputs = self._source.inputs(self.model, self.request)
        return self.with_tokens(inputs)

    def with_tokens(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Gives the token ids among the inputs their values."""
        for each in inputs.values():
            if self._values and isinstance(each, Tensor) and not each.is_floating_point():
                self._values.know(
                    each, call_unobserved(partial(self._source.token_ids, each.shape))
                )
        return inputs

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the forward and the backward pass."""
        modes = (_OnCpu() if self.request.on_cpu else None, self._values, self._fusion)
        with contextlib.ExitStack() as stack:
            for mode in filter(None, (self._source.running(), *modes)):
                stack.enter_context(mode)
            yield

    def forward(self, inputs: Mapping[str, Any]) -> Any:
        if not (dtype := self.request.autocast):
            return self.model(**inputs)
        with torch.autocast("cpu" if self.request.on_cpu else "cuda", getattr(torch, dtype)):
            return self.model(**inputs)

    def finished(self, profile: Profile) -> Profile:
        """Adds to the profile of a pass what the meta device could not show."""
        if self._attention:
            profile = self._attention.masked(profile)
        if self._fusion:
            profile = self._fusion.fused(profile)
        if self.scheme:
            profile = with_packed_products(profile, self._packed, self.scheme)
        return replace(profile, collectives=self.traffic.take())

    def _replaced_attention(self) -> attention.FusedAttention | None:
        model, parts = self.model, self.request.cp
        if attention.can_replace(model):
            is_needed = (
                parts > 1 or self._source.requests_fused_attention or attention.window_of(model)
            )
            return attention.FusedAttention(model, parts, self.traffic) if is_needed else None
        if parts > 1:
            kind = type(model).__name__
            raise ValueError(f"--cp does not apply: {kind} has no plain causal attention")
        return None


def _checkpoint(model: Any) -> None:
    if hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing()
    elif getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None)  # its newer name
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    else:
        raise ValueError(f"--checkpoint does not apply: {type(model).__name__} does not support it")


class _OnCpu(TorchFunctionMode):
    """A CPU has no fused dropout, nor fused attention with dropout or a mask that is trained."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.native_dropout:
            return torch.dropout(*args), None
        if function is nn.functional.scaled_dot_product_attention:
            mask = kwargs.get("attn_mask")
            if kwargs.get("dropout_p") or (mask is not None and mask.requires_grad):
                with sdpa_kernel(SDPBackend.MATH):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)
