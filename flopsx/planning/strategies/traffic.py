"""Records the collectives of a planned GPU, and stands in for them in the model's graph."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flopsx.result.ranks import Collective
from flopsx.result.tables import combine_rows

SPLIT = "split"  # each GPU keeps its part of a tensor that all of them have, and sends nothing


class Exchange(NamedTuple):
    """The collectives of the forward and the backward pass. They split or join along `axis`."""

    group: str
    size: int
    forward: str | None
    backward: str | None
    axis: int = -1


def collective(
    name: str, module: str | None, phase: str, group: str, size: int, sent: int, calls: int = 1
) -> Collective:
    """`sent` is the size of one call's whole buffer."""
    return Collective(name, module, phase, size, calls, calls * sent, None, None, group=group)


class Traffic:
    def __init__(self, model: nn.Module) -> None:
        self.is_backward = False
        self.names = {module: name for name, module in model.named_modules()}
        self._rows: list[Collective] = []

    def take(self) -> tuple[Collective, ...]:
        """Returns the collectives since the last call."""
        rows, self._rows = self._rows, []
        return combine_rows(Collective, rows)

    def note(
        self, name: str | None, module: nn.Module, way: Exchange, phase: str, sent: int
    ) -> None:
        if name not in (None, SPLIT):
            phase = "recompute" if phase == "forward" and self.is_backward else phase
            self._rows.append(collective(name, self.names[module], phase, *way[:2], sent))

    def exchange(self, tensor: Tensor, module: nn.Module, way: Exchange, copies: int = 1) -> Tensor:
        """`copies` is how many times each element is sent, as a token is to each of its experts."""
        shape = list(tensor.shape)
        if way.forward == "all_gather":
            shape[way.axis] *= way.size
        elif way.forward in ("reduce_scatter", SPLIT):
            shape[way.axis] //= way.size
        sent = copies * max(tensor.nbytes, torch.Size(shape).numel() * tensor.itemsize)
        self.note(way.forward, module, way, "forward", sent)
        in_backward = partial(self.note, way.backward, module, way, "backward", sent)
        return applied(_Exchanged, tensor, shape if way.forward else None, in_backward)


def applied(function: Any, *args: Any) -> Tensor:
    """Calls an autograd function, for which torch has no type annotations."""
    result: Tensor = function.apply(*args)
    return result


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, shape: list[int] | None, note: Callable[[], None]) -> Any:
        ctx.shape, ctx.note = tensor.shape, note
        return tensor.detach() if shape is None else tensor.new_empty(shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.note()
        (gradient,) = gradients
        return (
            gradient if gradient.shape == ctx.shape else gradient.new_empty(ctx.shape),
            None,
            None,
        )


def on_input(module: nn.Module, change: Callable[[Tensor], Tensor], prepend: bool = False) -> None:
    """Changes the hidden state that a module is called with."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, prepend=prepend, with_kwargs=True)


def on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)
