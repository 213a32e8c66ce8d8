"""The steps of a training run, as a trainer's callback reports them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Patch
from flopsx.capture.source import StepSource
from flopsx.capture.steps.batches import Batches
from flopsx.capture.steps.sources.evaluations import Evaluations
from flopsx.capture.steps.sources.excluded_calls import ExcludedCalls, FunctionPath
from flopsx.options import Options

_Result = TypeVar("_Result")


class TrainerSteps(StepSource):
    """`excluded` has the trainer's methods that are not training. `patches` are the callback's."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        excluded: Mapping[FunctionPath, str],
        patches: Iterable[Patch],
    ) -> None:
        super().__init__(options)
        self._model = model
        self.is_training = False  # the trainer is in its own training step
        self.context.clock.batches = self._batches = Batches(from_trainer=True)
        self._evaluations = Evaluations(self.context)  # for those that a callback runs itself
        self.add(self._evaluations)
        self.add(ExcludedCalls(self.context, excluded))
        self.add(Probe(self.context, patches))

    @property
    def has_observed(self) -> bool:
        return self.context.clock.totals()[0] > 0

    def resume(self) -> None:
        """Count what follows as training. This starts the session if it is not running."""
        if not self.is_running:
            self.start(self._model)
            self.context.probe(ModuleCalls).watch(self._on_model_call)
        self._evaluations.end()
        self.context.excluded.end_all()

    def exclude(self, name: str) -> None:
        """Count what follows for the region of this name, until `include(name)` or `resume()`."""
        if self.is_running:
            self.context.excluded.begin(name)

    def include(self, name: str) -> None:
        self.context.excluded.end(name)

    def add_batch(self, batch: object) -> None:
        if self.is_running:
            self._evaluations.end()  # one that a callback ran between two batches of a step
            parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            is_observed = self.context.clock.is_observing
            self._batches.add(None, self._model, parts, {}, is_observed=is_observed)

    def _on_model_call(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # In a training step, a call without gradients is a rollout or a reference model's.
        if not self.is_training or torch.is_grad_enabled():
            self._evaluations.on_model_call(site)
        if self.is_training and torch.is_grad_enabled() and not site.is_bare:
            module, is_observed = site.unwrapped().module(), self.context.clock.is_observing
            if module is not None and not self.context.excluded.open:
                self._batches.add(site, module, args, kwargs, is_observed=is_observed)

    def run_stopped(self, function: Callable[[], _Result]) -> _Result:
        """Call a function that needs a profiler of its own, and then go on as before."""
        was_running, names = self.is_running, self.context.excluded.open
        self.abort()
        result = function()
        if was_running:
            self.resume()
            for name in names:
                self.exclude(name)
        return result
