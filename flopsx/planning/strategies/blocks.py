"""Finds the parts of a model that parallel jobs split."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def blocks_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the outermost numbered modules that have children and can be called."""
    for name, child in module.named_children():
        if name.isdigit() and any(child.children()) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from blocks_of(child, f"{prefix}{name}.")


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose weights hold all the experts of a layer along their first axis."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith("experts") and any(p.dim() == 3 for p in module.parameters(recurse=False))
    ]


def text_config(config: Any) -> Any:
    """Returns the settings of the language model in a config of Transformers, or else None."""
    if not hasattr(config, "get_text_config"):
        return None
    # Asked for its decoder, an encoder-decoder's config would give a copy.
    return config.get_text_config(decoder=True if hasattr(config, "decoder") else None)


def head_of(model: Any) -> Any:
    """Returns the layer that gives the logits, or None."""
    finder = getattr(model, "get_output_embeddings", None) or getattr(model, "get_classifier", None)
    return finder() if finder else None


def linear_sides(layer: Any) -> tuple[int, int] | None:
    """Returns the sizes of a linear layer's input and output, and None for any other module."""
    if isinstance(layer, nn.Linear):
        return layer.weight.shape[1], layer.weight.shape[0]
    # Conv1D is GPT-2's linear layer, whose weight is transposed.
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" else None


def narrow(parameter: Tensor, axis: int, parts: int) -> None:
    """Leaves one GPU's part of a parameter, in place, so that tied weights stay tied."""
    shape = list(parameter.shape)
    shape[axis] = -(-shape[axis] // parts)
    parameter.data = parameter.new_empty(shape)


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {each for module in stacked_experts(model) for each in module.parameters()}
