"""Tells a program's evaluations from the passes without gradients that are part of its steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, followed_by
from flopsx.capture.steps.excluded import EVALUATION

# Passes that begin in one of the first two steps are regular once they have come in two steps in a
# row. Later, two evaluations may well fall into neighbouring steps, so it takes three.
_EARLY_STEPS, _EARLY_STREAK, _LATE_STREAK = 2, 2, 3

_Pass = tuple[Site, bool]  # a model, and whether it is in training mode


@dataclass
class _Provisional:
    """The passes of one kind in an early step, which count as evaluation until they come again."""

    index: int
    region: int
    is_likely_training: bool
    seconds: float = 0.0


class Evaluations(Probe):
    """A pass without gradients that comes in every step, such as a rollout, is part of the steps.

    One that comes now and then between steps begins an evaluation. That ends when a module is put
    into training mode, or a model is called with gradients.
    """

    def __init__(self, context: Context, optimizers: Iterable[torch.optim.Optimizer] = ()) -> None:
        train = Patch(nn.Module.__module__, "Module", "train", followed_by(self._on_mode))
        super().__init__(context, [train])
        self._optimizers = optimizers
        self._is_open = self._is_in_step = False
        self._last_training_step: int | None = None
        self._trained: set[Site] = set()
        self._streaks: dict[_Pass, tuple[int, int]] = {}  # the first and the last step of each
        self._provisionals: dict[_Pass, _Provisional] = {}
        self._provisional: _Provisional | None = None
        self._seconds_before = 0.0

    def start(self) -> None:
        """`Module.train` is wrapped only during an evaluation."""

    def before_stop(self) -> None:
        """Settle the provisional evaluations, if there was no second step to repeat them in."""
        self.end()
        steps, has_trained = self.context.clock.index, self._last_training_step is not None
        for kind, provisional in list(self._provisionals.items()):
            is_training = provisional.is_likely_training or not (steps or has_trained)
            if provisional.index == 0 and steps <= 1 and is_training:
                self._count_in_step(kind)

    def stop(self) -> None:
        self.end()

    def end(self) -> None:
        """End the current evaluation, if there is one."""
        super().stop()
        if self._is_open:
            excluded, before = self.context.excluded, self._seconds_before
            self._is_open = False
            excluded.end(EVALUATION)
            if provisional := self._provisional:
                provisional.seconds += excluded.seconds_of(EVALUATION) - before
            self._provisional = None

    @only_callees_compiled
    def within_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a trainer's method in which every pass is training, however rarely it comes."""
        before, self._is_in_step = self._is_in_step, True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_in_step = before

    def on_model_call(self, site: Site, *_: object) -> None:
        site, index = site.unwrapped(), self.context.clock.index
        module = site.module()
        if module is None or site.is_bare:
            return
        if torch.is_grad_enabled():
            self._last_training_step = index
            self._trained.add(site)
            self.end()
        elif self._is_open or not (self.context.excluded.open or self._is_in_step):
            self._on_pass((site, bool(getattr(module, "training", False))), module, index)

    def _on_pass(self, kind: _Pass, module: nn.Module, index: int) -> None:
        first, last = self._streaks.get(kind, (index, index))
        first = first if last >= index - 1 else index
        self._streaks[kind] = first, index
        if index - first + 1 >= (_EARLY_STREAK if first < _EARLY_STEPS else _LATE_STREAK):
            if kind in self._provisionals and first < _EARLY_STEPS:
                self._count_in_step(kind)
            return
        provisional = self._provisionals.get(kind)
        if self._is_open and (
            index >= _EARLY_STEPS or (provisional and provisional is self._provisional)
        ):
            return
        site, is_training = kind
        is_likely_training = is_training or not (site in self._trained or self._optimizes(module))
        if is_likely_training and self._last_training_step == index and not self._is_open:
            return  # the pass comes between a step's forward pass and its update
        self.end()
        if index < _EARLY_STEPS:
            if provisional is None:
                sites = self.context.sites
                sites.regions[region := sites.new_provisional_region()].name = EVALUATION
                provisional = self._provisionals[kind] = _Provisional(
                    index, region, is_likely_training
                )
            self._provisional = provisional
        self._is_open = True
        self._seconds_before = self.context.excluded.seconds_of(EVALUATION)
        self.patches.apply()
        self.context.excluded.begin(
            EVALUATION, self._provisional.region if self._provisional else None
        )

    def _count_in_step(self, kind: _Pass) -> None:
        provisional = self._provisionals.pop(kind)
        self.context.excluded.count_in_step(
            EVALUATION, provisional.region, provisional.index, provisional.seconds
        )

    def _optimizes(self, module: nn.Module) -> bool:
        own = {id(each) for each in module.parameters() if each.requires_grad}
        groups = (group for each in list(self._optimizers) for group in each.param_groups)
        return any(id(parameter) in own for group in groups for parameter in group["params"])

    def _on_mode(self, module: nn.Module, /, *_: Any, **__: Any) -> None:
        if module.training:
            self.end()
