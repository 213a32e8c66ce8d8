"""A fused optimizer for the meta device, on which torch's own optimizers refuse `fused=True`."""

from typing import Any

import torch
from torch import Tensor, nn

from flopsx.calibrate.efficiencies import adamw_step
from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.planning.request import Request
from flopsx.planning.strategies.data_parallel import Replicated
from flopsx.result.grouping import grouped


class FusedOptimizer(torch.optim.Optimizer):
    """AdamW or SGD whose state exists from the start, as it does after a real first step."""

    def __init__(self, model: nn.Module, request: Request, parallel: Replicated) -> None:
        super().__init__([each for each in model.parameters() if each.requires_grad], {})
        self._is_adam, self._parallel = request.optimizer == "adamw", parallel
        self._pieces: dict[Tensor, Tensor] = {}
        for parameter in self.param_groups[0]["params"]:
            self._pieces[parameter] = piece = parallel.optimizer_shard(parameter)
            state = self.state[parameter]
            if self._is_adam:
                state["exp_avg"], state["exp_avg_sq"] = (torch.empty_like(piece) for _ in "12")
                state["step"] = piece.new_empty((), dtype=torch.float32)
            if request.has_master and not request.layout.shards_weights:
                state["master"] = piece
            else:
                set_storage_bytes(piece, 0)  # it stands for a part of the parameter itself

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        used = filter(self._parallel.has_gradient, self._pieces)
        for group in grouped(used, lambda each: self._pieces[each].dtype).values():
            pieces = [self._pieces[each] for each in group]
            gradients = [each.detach() for each in pieces]  # only the sizes matter
            if not self._is_adam:
                torch._foreach_add_(pieces, gradients, alpha=-1e-3)  # without momentum
                continue
            states = (
                [self.state[p][key] for p in group] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw_step(pieces, gradients, *states)
