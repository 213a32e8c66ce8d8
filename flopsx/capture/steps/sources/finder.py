"""Finds the steps of a program that does not mark them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler import record_function
from torch.optim.optimizer import Optimizer

from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sites import Site
from flopsx.capture.modules.tree import descendants
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Patch
from flopsx.capture.source import StepSource
from flopsx.capture.steps.batches import Batches
from flopsx.capture.steps.sources.evaluations import Evaluations
from flopsx.capture.steps.sources.excluded_calls import TRANSFORMERS, ExcludedCalls
from flopsx.capture.steps.sources.generation import Generating
from flopsx.capture.steps.sources.last_step import LastStep
from flopsx.capture.steps.sources.model_calls import CalledAgain
from flopsx.capture.steps.sources.optimizers import Optimizers
from flopsx.capture.steps.sources.replays import Replays
from flopsx.capture.steps.sources.serving import Serving
from flopsx.capture.warning import warn
from flopsx.options import Options, StepOn
from flopsx.result.caveat import Kind
from flopsx.result.profile import ProfileData

_RULE = Kind("step rule", "{subject}")
_TRAINING_STEP = ("transformers.trainer", "Trainer", "training_step")


class StepFinder(StepSource):
    """The first step begins with the first module call, which leaves out the program's set-up.

    Once the program has made an optimizer, its optimizers end the steps. Until then, a step ends
    when a model is called again. `after_step` is called after each step. After `limit` observed
    steps the finder stops itself first.
    """

    def __init__(
        self,
        options: Options,
        limit: int | None,
        step_on: StepOn,
        after_step: Callable[[], None],
        seconds_before: float = 0.0,
    ) -> None:
        """`seconds_before` is the time for which the program has run already."""
        super().__init__(options, limit)
        context = self.context
        context.run.seconds = seconds_before
        self._clock = context.clock
        self._clock.is_observing = False
        self._clock.batches = self._batches = Batches(from_trainer=False)
        self._serving = Serving(context)
        self._optimizers = Optimizers(context, self._on_optimizer_made, self._on_optimizer_step)
        self._evaluations = Evaluations(context, self._optimizers.cycle.all)
        self.add(self._evaluations)
        self.add(ExcludedCalls(context, TRANSFORMERS))
        self.add(Probe(context, [Patch(*_TRAINING_STEP, self._evaluations.within_step)]))
        self._replays = Replays(context, self._on_call, self._on_optimizer_step)
        self.add(self._replays)
        self._last_step = LastStep(context)
        if step_on != "model":
            self.add(self._optimizers)
        self._step_on, self._after_step = step_on, after_step
        self._lock = threading.RLock()
        self._called_again = CalledAgain(self._end_step)
        self._begun = False
        self._has_weights: dict[Site, bool] = {}
        self._late_range = contextlib.ExitStack()
        # The region of work that may belong to step 0 or to step 1, of which only one is observed.
        self._provisional: int | None = None
        self._final: ProfileData | None = None

    def start(self, model: nn.Module | None = None) -> None:
        super().start(model)
        self.context.probe(ModuleCalls).watch(self._on_call)

    @property
    def has_begun(self) -> bool:
        return self._begun

    def note_error(self) -> None:
        """Let the probes see the error that is being handled, as the stop comes only at exit."""
        with self._guarded():
            for probe in self.context.probes.values() if self.is_running else ():
                probe.before_stop()

    def finish(self) -> ProfileData:
        """Stop, unless the finder has stopped already, and return the result."""
        with self._lock:
            self._optimizers.stop()  # a stop within an optimizer's step had to leave its hooks
            if self._final is None:
                self._end_last_step()
                self.abort()
                self._final = self.result()
            return self._final

    def _end_last_step(self) -> None:
        self._evaluations.before_stop()
        self._settle_provisional()
        if not (self._begun and self.is_running):
            return
        has_update = self._last_step.has_update or self._optimizers.has_compiled_update()
        if self._step_on == "optimizer" and self.steps and not has_update:
            self._last_step.drop_open_step()
        else:
            self._clock.drop_tail()

    def so_far(self, use: Callable[[ProfileData], None]) -> None:
        """Pass the result so far to `use`, on any thread, without waiting for the device."""
        with self._lock:
            profile = self._final or self.result(waits=False)
        self.context.run_unprofiled(lambda: use(profile))

    def result(self, *, waits: bool = True) -> ProfileData:
        profile = super().result(waits=waits)
        return replace(profile, caveats=(_RULE(self._rule()), *profile.caveats))

    def _rule(self) -> str:
        if self._step_on != "optimizer":
            return "A step ends when a model is called again."
        if self.steps == 0:
            return "No optimizer stepped, so all is one step. --step-on model counts model calls."
        return "A step ends with an optimizer step."

    def _on_optimizer_made(self) -> None:
        self._step_on = "optimizer"

    def _on_optimizer_step(self, optimizer: Optimizer) -> None:
        with self._guarded():
            if not self.is_running:
                return
            if captured := self._replays.capturing:
                captured.optimizers[optimizer] = None
                return
            self._late_range.close()
            self._evaluations.end()
            self._step_on = "optimizer"
            if self._begun:
                self._judge(optimizer)
            else:
                self._begin(in_step=False)

    def _judge(self, optimizer: Optimizer) -> None:
        clock, cycle = self._clock, self._optimizers.cycle
        if cycle.is_repeat(optimizer):
            clock.tick_at_mark()
            if self._provisional is not None:
                clock.is_observing = clock.observes(clock.index)
        self._settle_provisional()
        verdict = cycle.judge(optimizer)
        self._last_step.on_update(ends_step=verdict != "may end")
        if verdict == "ends" or clock.is_done:
            self._end_step()
        elif verdict == "late":
            clock.close_late_update()
        else:
            clock.mark()
            if clock.index == 0 and clock.observes(1) != clock.is_observing:
                self._provisional = self.context.sites.new_provisional_region()
                self.context.observe_in(self._provisional)

    def _settle_provisional(self) -> None:
        """It is now known which step the work since the mark belongs to, and so if it counts."""
        if self._provisional is not None:
            self.context.sites.regions[self._provisional].is_in_steps = self._clock.is_observing
            self.context.stop_observing_in(self._provisional)
            self._provisional = None

    def _on_call(self, site: Site, *inputs: Any) -> None:
        with self._guarded():
            if not self.is_running:
                return
            if captured := self._replays.capturing:
                captured.models[site] = None
                return
            if not self._begun:
                self._begin(in_step=self._optimizers.open_steps() > 0)
            if self._step_on == "optimizer":
                self._on_training_call(site)
            elif self._is_model(site):
                self._serving.on_model_call()
                self._called_again(site)
            if self.is_running and self._is_model(site) and not self.context.excluded.open:
                self._note_batch(site, inputs)

    def _on_training_call(self, site: Site) -> None:
        if self._optimizers.has_compiled_update():
            self._last_step.on_update(ends_step=True)
            self._end_step()
        if self.is_running:
            self._evaluations.on_model_call(site)
            if not self.context.excluded.open:
                self._last_step.on_model_call()

    def _note_batch(self, site: Site, inputs: Any) -> None:
        self._clock.has_called = True
        module = site.unwrapped().module()
        # In training, a call without gradients is a teacher's or a target's, on the same batch.
        if module is None or (self._step_on == "optimizer" and not torch.is_grad_enabled()):
            return
        if not inputs:
            self._batches.give_up()  # a graph's replay has a batch that flopsx cannot see
            return
        if self.context.probe(Generating).is_open():
            self._batches.give_up(on_tokens=False)  # each token would count its sample again
        self._batches.add(site, module, *inputs, is_observed=self._clock.is_observing)

    def _begin(self, in_step: bool) -> None:
        self._begun = True
        # A library may have been half imported when the agent started, so try its patches again.
        for kind in (ExcludedCalls, Probe):
            self.context.probes[kind].patches.apply()
        self._clock.is_observing = self._clock.observes(0)
        self.context.follow_clock()
        self._clock.restart()
        self._serving.restart()
        if in_step:
            # The model runs in the step's closure, so the range that marks the phase was missed.
            self._late_range.enter_context(record_function("Optimizer.step#flopsx"))

    def _end_step(self) -> None:
        self.step()
        if self._clock.is_done:
            self.finish()
        elif self._step_on == "optimizer":
            self._last_step.on_step()
        self._after_step()

    def _is_model(self, site: Site) -> bool:
        """Losses and data transforms are modules too, and may be called many times a step."""
        if site not in self._has_weights:
            self._has_weights[site] = any(each.weights for each in descendants(site))
        return self._has_weights[site]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn an error into a warning, since it would otherwise end the user's job."""
        try:
            with self._lock:
                yield
        except Exception as error:
            warn(f"a step may have been missed: {error!r}")
