"""Adds LoRA adapters that cost the same as PEFT's with `target_modules="all-linear"`."""

from typing import Any

import torch
from torch import Tensor, nn


def add_adapters(model: nn.Module, rank: int, dtype: torch.dtype) -> None:
    finder = getattr(model, "get_output_embeddings", None) or getattr(model, "get_classifier", None)
    head = finder() if finder else None
    layers = [(each, sides) for each in model.modules() if (sides := _sides(each))]
    layers = [(layer, sides) for layer, sides in layers if layer is not head]
    if not layers:
        raise ValueError("--lora adapts linear layers, and this model has none but its head")
    model.requires_grad_(False)
    for layer, (inputs, outputs) in layers:
        layer.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=dtype)
        layer.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=dtype)
        layer.register_forward_hook(_adapted)


def _sides(layer: Any) -> tuple[int, int] | None:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    # Conv1D is GPT-2's linear layer, whose weight is transposed.
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" else None


def _adapted(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    change: Tensor = layer.lora_B(layer.lora_A(inputs[0].to(layer.lora_A.weight.dtype)))
    return (output + change * 2.0).to(output.dtype)
