"""Finds the evaluations that a program runs between its training steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, followed_by
from flopsx.capture.steps.excluded import EVALUATION


class Evaluations(Probe):
    """An evaluation begins when a model that is being trained runs in eval mode without gradients.

    It ends when a module is put into training mode, or a model is called with gradients.
    """

    def __init__(self, context: Context, optimizers: Iterable[torch.optim.Optimizer] = ()) -> None:
        train = Patch(nn.Module.__module__, "Module", "train", followed_by(self._on_mode))
        super().__init__(context, [train])
        self.has_trained = False
        self._optimizers = optimizers
        self._is_open = False
        # Whether eval mode means evaluation for each model: not if it is frozen, or trains in it.
        self._evaluates: dict[Site, bool] = {}

    def start(self) -> None:
        """`Module.train` is wrapped only during an evaluation."""

    def stop(self) -> None:
        """End the current evaluation, if there is one."""
        super().stop()
        if self._is_open:
            self._is_open = False
            self.context.excluded.end(EVALUATION)

    def on_model_call(self, site: Site, *_: object) -> None:
        site = site.unwrapped()
        module = site.module()
        if module is None or site.is_bare:
            return
        training = getattr(module, "training", False)
        if torch.is_grad_enabled():
            self.has_trained = True
            self._evaluates[site] = training
            self.stop()
        elif not training and not self._is_open and not self.context.excluded.open:
            if site not in self._evaluates:
                self._evaluates[site] = self._is_optimized(module)
            if self._evaluates[site]:
                self._is_open = True
                self.patches.apply()
                self.context.excluded.begin(EVALUATION)

    def _is_optimized(self, module: nn.Module) -> bool:
        own = {id(each) for each in module.parameters() if each.requires_grad}
        groups = (group for each in list(self._optimizers) for group in each.param_groups)
        return any(id(parameter) in own for group in groups for parameter in group["params"])

    def _on_mode(self, module: nn.Module, /, *_: Any, **__: Any) -> None:
        if module.training:
            self.stop()
