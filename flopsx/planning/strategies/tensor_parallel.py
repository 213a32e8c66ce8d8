"""Leaves one GPU's part of each layer, as the model's own tensor-parallel plan says.

The model's code then runs on those parts, as it does in a real job.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.planning.request import Request
from flopsx.planning.strategies.blocks import (
    head_of,
    narrow,
    stacked_experts,
    text_config,
)
from flopsx.planning.strategies.pipeline import outline_of
from flopsx.planning.strategies.traffic import SPLIT, Exchange, Traffic, on_input, on_output
from flopsx.units import block_pattern

_SEQUENCE = 1  # the axis of a hidden state
_COLUMNS, _ROWS, _EXPERTS = "colwise", "rowwise", "experts"
_SUMMED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_HEADS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


def split_tensors(model: Any, request: Request, traffic: Traffic) -> None:
    styles = dict(_styles(model))
    if not any(_COLUMNS in style and ".*." in name for name, style in _plan_of(model).items()):
        raise ValueError(
            f"--tp does not apply: {type(model).__name__} comes with no tensor-parallel plan"
        )
    for setting, words in _HEADS.items():
        if (count := getattr(text_config(model.config), setting, None) or 0) % request.tp:
            raise ValueError(f"--tp {request.tp} does not divide the model's {count} {words}")
    styles |= dict.fromkeys(stacked_experts(model), _EXPERTS)
    embedding, head = model.get_input_embeddings(), head_of(model)
    splitter = _Splitter(request, traffic, embedding.weight.shape[1])
    splitter.vocabulary(embedding, head, embedding in styles)
    styles = {module: style for module, style in styles.items() if module not in (embedding, head)}
    for module, style in styles.items():
        splitter.layer(module, style)
    if request.splits_sequence:
        splitter.sequence(model, styles)


def _plan_of(model: Any) -> dict[str, str]:
    return getattr(model, "_tp_plan", None) or {}


def _styles(model: Any) -> Iterator[tuple[nn.Module, str]]:
    plan = _plan_of(model)
    for name, module in model.named_modules():
        if style := plan.get(block_pattern(name) or ""):
            yield module, style


class _Splitter:
    def __init__(self, request: Request, traffic: Traffic, width: int) -> None:
        self._width = width  # of a hidden state
        self._request, self._traffic, self._size = request, traffic, request.tp

    def vocabulary(self, embedding: Any, head: Any, splits_embedding: bool) -> None:
        """The logits are gathered for the loss, unless that works on each GPU's part of them."""
        request = self._request
        is_tied = head is not None and head.weight is embedding.weight
        if splits_embedding or is_tied or request.splits_sequence:
            narrow(embedding.weight, 0, self._size)
            embedding.padding_idx = None  # that row may be another GPU's
            on_output(embedding, self._by(embedding, "all_reduce", None))
        if request.splits_sequence:
            on_output(embedding, self._kept_in_parts)
        if head is None:
            return
        vocabulary = head.out_features
        for parameter in head.parameters():
            if not (is_tied and parameter is head.weight):
                narrow(parameter, 0, self._size)
        if request.splits_sequence:
            on_input(head, self._by(head, "all_gather", "reduce_scatter", _SEQUENCE))
            return
        on_input(head, self._by(head, None, "all_reduce"))
        if not request.fused_loss:
            gather = self._by(head, "all_gather", SPLIT)
            on_output(head, lambda logits: gather(logits)[..., :vocabulary])

    def layer(self, module: Any, style: str) -> None:
        is_columns, is_rows = _COLUMNS in style, _ROWS in style and "embedding" not in style
        if style == _EXPERTS:
            self._narrow_experts(module)
        elif (is_columns or is_rows) and isinstance(module, nn.Linear):
            self._narrow(module, module.weight, int(is_rows))
            if is_columns and module.bias is not None:
                narrow(module.bias, 0, self._size)
        else:
            for parameter in module.parameters() if style in _SUMMED else ():
                if parameter.requires_grad:
                    parameter.register_hook(self._by_gradient(module))
            return
        if style.endswith(("gather_output", "colwise_rep")):
            on_output(module, self._by(module, "all_gather", SPLIT))
        if style.endswith(("split_input", "rowwise_rep")):
            on_input(module, self._by(module, SPLIT, "all_gather"))
        if not self._request.splits_sequence:
            if not is_rows:
                on_input(module, self._by(module, None, "all_reduce"))
            if not is_columns:
                on_output(module, self._by(module, "all_reduce", None))

    def sequence(self, model: nn.Module, styles: dict[nn.Module, str]) -> None:
        """Between its split layers, a block works on one GPU's part of the sequence."""
        blocks = [model.get_submodule(name) for name in outline_of(model).blocks]
        for first in blocks[:1] or [head_of(model)]:  # a pipeline's last stage may have no block
            on_input(first, self._by(first, SPLIT, None, _SEQUENCE), prepend=True)
        for part in (child for block in blocks for child in block.children()):
            inner = " ".join(styles.get(each, "") for each in part.modules())
            if _COLUMNS in inner or _EXPERTS in inner:
                self._gather_for(part)
            if _ROWS in inner or _EXPERTS in inner:
                on_output(part, self._by(part, "reduce_scatter", "all_gather", _SEQUENCE))
            elif _COLUMNS in inner and part not in styles:  # its last layer gathers its output
                on_output(part, self._by(part, SPLIT, "all_gather", _SEQUENCE))

    def _gather_for(self, part: nn.Module) -> None:
        """As in Megatron, only the GPU's part is kept, and the backward pass gathers it again."""
        gather = self._by(part, "all_gather", "reduce_scatter", _SEQUENCE)
        again = self._by(part, None, "all_gather")

        def leave(_: nn.Module, args: tuple[Tensor, ...], kwargs: Any, output: Any) -> None:
            self._kept_in_parts(args[0] if args else kwargs["hidden_states"])

        on_input(part, lambda hidden: again(gather(hidden)))
        part.register_forward_hook(leave, with_kwargs=True)

    def _kept_in_parts(self, hidden: Tensor) -> Tensor:
        set_storage_bytes(hidden, hidden.nbytes / self._size)
        return hidden

    def _narrow_experts(self, experts: nn.Module) -> None:
        down = next(each for name, each in experts.named_parameters() if "down" in name)
        is_transposed = getattr(experts, "is_transposed", down.shape[1] != self._width)
        for name, parameter in experts.named_parameters(recurse=False):
            if parameter.dim() == 3:
                self._narrow(experts, parameter, 1 if ("down" in name) == is_transposed else 2)
            elif "down" not in name:
                narrow(parameter, 1, self._size)

    def _narrow(self, module: nn.Module, weight: Tensor, axis: int) -> None:
        if weight.shape[axis] % self._size:
            raise ValueError(
                f"--tp {self._size} does not divide the {weight.shape[axis]:,} features of "
                f"{self._traffic.names[module]}"
            )
        narrow(weight, axis, self._size)

    def _by(
        self, module: nn.Module, forward: str | None, backward: str | None, axis: int = -1
    ) -> partial[Tensor]:
        way = Exchange("tensor", self._size, forward, backward, axis)
        return partial(self._traffic.exchange, module=module, way=way)

    def _by_gradient(self, module: nn.Module) -> Any:
        way = Exchange("tensor", self._size, None, None)
        return lambda each: self._traffic.note("all_reduce", module, way, "backward", each.nbytes)
