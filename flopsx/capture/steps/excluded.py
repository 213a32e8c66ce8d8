"""Stretches of a program that are part of no step, such as an evaluation."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.capture.steps.clock import StepClock

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

EVALUATION = "evaluation"
SAVING = "saving"
UNNAMED = ""  # has no region


class ExcludedPeriods:
    """While one is open, the clock of steps stands still and the work goes to its region alone.

    They may overlap, and the latest counts.
    """

    def __init__(self, recording: "Recording", sites: Sites, clock: StepClock) -> None:
        self._recording = recording
        self._sites = sites
        self._clock = clock
        self.open: list[str] = []
        self.seconds: dict[str, float] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._since = 0.0

    def begin(self, name: str) -> None:
        if not self.open:
            self._clock.drop_idle_time()  # such as that for starting the evaluation's loader
        self._change([*self.open, name])

    def end(self, name: str) -> None:
        if name in self.open:
            rest = self.open[::-1]
            rest.remove(name)
            self._change(rest[::-1])

    def end_all(self) -> None:
        self._change([])

    def has_region(self) -> bool:
        return any(self.open[-1:])

    def leave_out(self, seconds: float) -> None:
        """The last so many seconds were no part of the one that is open."""
        self._since = min(self._since + seconds, time.perf_counter())

    def seconds_of(self, name: str) -> float:
        so_far = time.perf_counter() - self._since if self.open[-1:] == [name] else 0.0
        return self.seconds.get(name, 0.0) + so_far

    def take_back(self, name: str) -> None:
        """It was part of the open step after all."""
        if name in self.seconds:
            self._sites.regions[self._sites.of_excluded(name)].counts = True
            self._clock.add_seconds(self.seconds.pop(name))

    def _change(self, names: list[str]) -> None:
        before, after = self.open[-1:], names[-1:]
        self.open = names
        if before == after:
            return
        started, self._since = self._since, time.perf_counter()
        for name in before:
            self.seconds[name] = self.seconds.get(name, 0.0) + self._since - started
            self._recording.set_excluded(self._sites.of_excluded(name), False)
        for name in after:
            self._recording.set_excluded(self._sites.of_excluded(name), True)
        self._clock.pause() if after else self._clock.resume()
        self.on_change()


class Evaluations:
    """A watcher that finds evaluations: a model that is trained runs in eval mode with no gradient.

    One lasts until a module is put into training mode, or a model is called with gradients.
    """

    def __init__(
        self, excluded: ExcludedPeriods, optimizers: Iterable[torch.optim.Optimizer] = ()
    ) -> None:
        self.has_trained = False
        self._excluded = excluded
        self._optimizers = optimizers
        self._is_open = False
        # Whether eval mode sets a model's evaluation apart: not if it is frozen, or trains in it.
        self._evaluates: dict[Site, bool] = {}
        self._patches = Patches([Patch(nn.Module.__module__, "Module", "train", self._train)])

    def __call__(self, site: Site, *_: object) -> None:
        site = site.unwrapped()
        module = site.module()
        if module is None or site.is_bare:
            return
        training = getattr(module, "training", False)
        if torch.is_grad_enabled():
            self.has_trained = True
            self._evaluates[site] = training
            self.end()
        elif not training and not self._is_open and not self._excluded.open:
            if site not in self._evaluates:
                self._evaluates[site] = self._is_optimized(module)
            if self._evaluates[site]:
                self._is_open = True
                self._patches.apply()
                self._excluded.begin(EVALUATION)

    def end(self) -> None:
        self._patches.undo()
        if self._is_open:
            self._is_open = False
            self._excluded.end(EVALUATION)

    def _is_optimized(self, module: nn.Module) -> bool:
        own = {id(each) for each in module.parameters() if each.requires_grad}
        groups = (group for each in list(self._optimizers) for group in each.param_groups)
        return any(id(parameter) in own for group in groups for parameter in group["params"])

    @passes_through
    def _train(self, train: Method, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = train(module, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and module.training:
            self.end()
        return result
