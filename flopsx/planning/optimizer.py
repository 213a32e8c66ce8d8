"""A fused optimizer for the meta device, on which torch's own optimizers refuse `fused=True`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from flopsx.calibrate.efficiencies import adamw_step


class Fused(torch.optim.Optimizer):
    """AdamW or SGD whose state exists from the start, as it does after a real first step.

    `stored` returns what this device stores of a parameter: the parameter itself, or a shard.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], kind: str, stored: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__([each for each in parameters if each.requires_grad], {})
        self._kind, self._stored = kind, stored
        for parameter in self.param_groups[0]["params"] if kind == "adamw" else ():
            piece = stored(parameter)
            self.state[parameter] = {
                "exp_avg": piece.new_empty(piece.shape),
                "exp_avg_sq": piece.new_empty(piece.shape),
                "step": piece.new_empty((), dtype=torch.float32),
            }

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        used = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        for dtype in dict.fromkeys(self._stored(each).dtype for each in used):
            group = [each for each in used if self._stored(each).dtype == dtype]
            pieces = list(map(self._stored, group))
            gradients = [each.detach() for each in pieces]  # only the sizes matter
            if self._kind == "sgd":
                torch._foreach_add_(pieces, gradients, alpha=-1e-3)  # without momentum
                continue
            states = (self.state[each].values() for each in group)
            adamw_step(pieces, gradients, *zip(*states, strict=True))
