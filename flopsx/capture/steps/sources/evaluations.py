"""Tells a program's evaluations from the passes without gradients that are part of its steps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Method, Patch, followed_by
from flopsx.capture.steps.excluded import EVALUATION

# Passes that begin in one of the first two steps are regular once they have come in two steps in a
# row. Later, two evaluations may well fall into neighbouring steps, so it takes three.
_EARLY_STEPS, _EARLY_STREAK, _LATE_STREAK = 2, 2, 3

_Pass = tuple[Site, bool]  # a model, and whether it is in training mode


@dataclass
class _Trial:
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
        self._trials: dict[_Pass, _Trial] = {}
        self._trial: _Trial | None = None
        self._seconds_before = 0.0

    def start(self) -> None:
        """`Module.train` is wrapped only during an evaluation."""

    def before_stop(self) -> None:
        """Settle the trials of a program that has had no second step to repeat them in."""
        self.stop()
        steps, has_trained = self.context.clock.index, self._last_training_step is not None
        for kind, trial in list(self._trials.items()):
            is_training = trial.is_likely_training or not (steps or has_trained)
            if trial.index == 0 and steps <= 1 and is_training:
                self._take_back(kind)

    def stop(self) -> None:
        """End the current evaluation, if there is one."""
        super().stop()
        if self._is_open:
            excluded, before = self.context.excluded, self._seconds_before
            self._is_open = False
            excluded.end(EVALUATION)
            if trial := self._trial:
                trial.seconds += excluded.seconds_of(EVALUATION) - before
            self._trial = None

    @passes_through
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
            self.stop()
        elif self._is_open or not (self.context.excluded.open or self._is_in_step):
            self._on_pass((site, bool(getattr(module, "training", False))), module, index)

    def _on_pass(self, kind: _Pass, module: nn.Module, index: int) -> None:
        first, last = self._streaks.get(kind, (index, index))
        first = first if last >= index - 1 else index
        self._streaks[kind] = first, index
        if index - first + 1 >= (_EARLY_STREAK if first < _EARLY_STEPS else _LATE_STREAK):
            if kind in self._trials and first < _EARLY_STEPS:
                self._take_back(kind)
            return
        trial = self._trials.get(kind)
        if self._is_open and (index >= _EARLY_STEPS or (trial and trial is self._trial)):
            return
        site, is_training = kind
        is_likely_training = is_training or not (site in self._trained or self._optimizes(module))
        if is_likely_training and self._last_training_step == index and not self._is_open:
            return  # the pass comes between a step's forward pass and its update
        self.stop()
        if index < _EARLY_STEPS:
            if trial is None:
                sites = self.context.sites
                sites.regions[region := sites.new_trial()].name = EVALUATION
                trial = self._trials[kind] = _Trial(index, region, is_likely_training)
            self._trial = trial
        self._is_open = True
        self._seconds_before = self.context.excluded.seconds_of(EVALUATION)
        self.patches.apply()
        self.context.excluded.begin(EVALUATION, self._trial.region if self._trial else None)

    def _take_back(self, kind: _Pass) -> None:
        trial = self._trials.pop(kind)
        self.context.excluded.take_back(EVALUATION, trial.region, trial.index, trial.seconds)

    def _optimizes(self, module: nn.Module) -> bool:
        own = {id(each) for each in module.parameters() if each.requires_grad}
        groups = (group for each in list(self._optimizers) for group in each.param_groups)
        return any(id(parameter) in own for group in groups for parameter in group["params"])

    def _on_mode(self, module: nn.Module, /, *_: Any, **__: Any) -> None:
        if module.training:
            self.stop()
