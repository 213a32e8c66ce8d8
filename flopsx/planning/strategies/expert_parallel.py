"""Leaves one GPU's experts. It gets as many tokens from the others as it sends to them."""

from typing import Any

from torch import Tensor, nn

from flopsx.planning.strategies.blocks import narrow, stacked_experts
from flopsx.planning.strategies.traffic import Exchange, Traffic


def split_experts(model: nn.Module, size: int, traffic: Traffic) -> None:
    if not (layers := stacked_experts(model)):
        raise ValueError(f"--ep does not apply: {type(model).__name__} has no stacked experts")
    way = Exchange("expert", size, "all_to_all", "all_to_all")

    def dispatch(experts: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return traffic.exchange(args[0], experts, way, _choices(args)), *args[1:]

    def combine(experts: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return traffic.exchange(output, experts, way, _choices(args))

    for layer in layers:
        _narrow(layer, size)
        layer.register_forward_pre_hook(dispatch)
        layer.register_forward_hook(combine)


def _narrow(experts: Any, size: int) -> None:
    count = len(next(experts.parameters(recurse=False)))
    if count % size:
        raise ValueError(f"--ep {size} does not divide the model's {count} experts")
    for parameter in experts.parameters(recurse=False):
        narrow(parameter, 0, size)
    experts.num_experts = count // size


def _choices(args: tuple[Tensor, ...]) -> int:
    """Returns how many experts a token goes to, from the indices that follow the hidden state."""
    return args[1].shape[-1] if len(args) > 1 else 1
