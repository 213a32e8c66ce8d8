"""Stand-ins for the losses of language models that keep less than Transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn

from flopsx.planning.request import Request
from flopsx.planning.strategies.blocks import head_of
from flopsx.planning.strategies.traffic import Exchange, Traffic, applied

_CHUNK_TOKENS = 1024
_STATISTICS = 3  # a split vocabulary's largest logit, the sum of exponentials and the label's logit


def replace_loss(model: Any, request: Request, traffic: Traffic) -> None:
    head = head_of(model)
    has_loss = isinstance(head, nn.Linear) and getattr(model, "can_generate", bool)()
    if request.fused_loss and not has_loss:
        raise ValueError(f"--fused-loss does not apply: {type(model).__name__} predicts no tokens")
    if not (has_loss and request.train):
        return
    if not (request.fused_loss or request.compile or request.splits_sequence):
        return
    if request.fused_loss:
        dtype = getattr(torch, request.autocast or "", None)
        head.forward = lambda hidden: applied(
            _FusedLoss,
            hidden.to(dtype or head.weight.dtype),
            head.weight.to(dtype or head.weight.dtype),
        )

    def loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        if not request.fused_loss:
            logits = applied(_CompiledLoss if request.compile else _SplitLoss, logits)
        is_split = request.splits_sequence or (request.fused_loss and request.tp > 1)
        way = Exchange("tensor", request.tp, None, None)
        for _index in range(_STATISTICS if is_split else 0):
            traffic.note("all_reduce", head, way, "forward", 4 * logits.numel())
        return logits.mean()

    model.loss_function = loss


def _for_each_token(logits: Tensor) -> Tensor:
    """Reads the logits once, as a kernel that finds their normalizer does."""
    return torch.amax(logits, -1, keepdim=True, out=logits.new_empty(*logits.shape[:-1], 1))


class _CompiledLoss(torch.autograd.Function):
    """Keeps the logits as they are, and recomputes the softmax for their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return _for_each_token(logits).float()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        (logits,) = ctx.saved_tensors
        return torch.mul(logits, gradients[0], out=torch.empty_like(logits))


class _SplitLoss(torch.autograd.Function):
    """Megatron's loss on a part of the vocabulary, which works in place on a float32 copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        softmax = logits.to(torch.float32, copy=True)
        softmax.sub_(_for_each_token(softmax)).exp_()
        softmax.div_(total := _for_each_token(softmax))
        ctx.save_for_backward(softmax)
        ctx.dtype = logits.dtype
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.saved_tensors[0].mul_(gradients[0]).to(ctx.dtype)


class _FusedLoss(torch.autograd.Function):
    """The head and the loss for a chunk of tokens at a time, so that no logits are kept.

    Real kernels compute a chunk's gradients at once. Here that work counts for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        for chunk in hidden.flatten(0, -2).split(_CHUNK_TOKENS):
            logits = chunk @ weight.T
            logits.sub_(_for_each_token(logits))
            del logits
        return hidden.new_empty(*hidden.shape[:-1], 1, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        hidden, weight = ctx.saved_tensors
        of_hidden = hidden.new_empty(hidden.shape)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in of_hidden.flatten(0, -2).split(_CHUNK_TOKENS):
            of_logits = chunk.new_empty(len(chunk), len(weight))
            torch.mm(of_logits, weight, out=chunk)
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, chunk)
            del of_logits
        return of_hidden, of_weight
