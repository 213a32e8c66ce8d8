"""Adds LoRA adapters that cost the same as PEFT's with `target_modules="all-linear"`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flopsx.planning.strategies.blocks import head_of, linear_sides, stacked_experts


def add_adapters(model: nn.Module, rank: int, dtype: torch.dtype) -> None:
    head = head_of(model)
    layers = [(each, sides) for each in model.modules() if (sides := linear_sides(each))]
    layers = [(layer, sides) for layer, sides in layers if layer is not head]
    if not layers:
        raise ValueError("--lora adapts linear layers, and this model has none but its head")
    bare = [*stacked_experts(model), *(each for each in model.modules() if _is_router(each))]
    model.requires_grad_(False)
    for layer, (inputs, outputs) in layers:
        layer.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=dtype)
        layer.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=dtype)
        layer.register_forward_hook(_adapted, prepend=True)
    for module in bare:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() == 3 or name == "weight":
                # The gate and up matrices are stored as one, which gets the rank of both.
                _adapt_weight(module, name, rank * (1 + ("gate_up" in name)), dtype)


def _is_router(module: nn.Module) -> bool:
    is_bare = isinstance(getattr(module, "weight", None), Tensor) and not linear_sides(module)
    return is_bare and type(module).__name__.endswith("Router")


def _adapted(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    change: Tensor = layer.lora_B(layer.lora_A(inputs[0].to(layer.lora_A.weight.dtype)))
    return (output + change * 2.0).to(output.dtype)


def _adapt_weight(module: nn.Module, name: str, rank: int, dtype: torch.dtype) -> None:
    """A weight that is not a layer gets the adapter's product added for the time of a call."""
    weight = module.get_parameter(name)
    *experts, rows, columns = weight.shape
    make = partial(torch.empty, *experts, device="meta", dtype=dtype)
    left, right = nn.Parameter(make(rows, rank)), nn.Parameter(make(rank, columns))
    module.register_parameter(f"{name}_lora_B", left)
    module.register_parameter(f"{name}_lora_A", right)

    def merge(*_: Any) -> None:
        vars(module)[name] = weight + left.to(weight.dtype) @ right.to(weight.dtype)

    def unmerge(*_: Any) -> None:
        vars(module).pop(name, None)

    module.register_forward_pre_hook(merge)
    module.register_forward_hook(unmerge, always_call=True)
