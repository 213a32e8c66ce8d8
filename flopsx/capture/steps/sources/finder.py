"""A profiler that finds the steps of a program that does not mark them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.autograd.profiler import record_function
from torch.optim.optimizer import Optimizer

from flopsx.capture.modules.sites import Site
from flopsx.capture.options import Options
from flopsx.capture.session import Session
from flopsx.capture.steps.batches import Batches
from flopsx.capture.steps.excluded import EVALUATION, Evaluations
from flopsx.capture.steps.sources.excluded_calls import SAVERS, TRANSFORMERS, ExcludedCalls
from flopsx.capture.steps.sources.model_calls import CalledAgain
from flopsx.capture.steps.sources.optimizers import Optimizers
from flopsx.capture.warning import warn
from flopsx.facade import Profile
from flopsx.result.caveat import Kind

StepOn = Literal["auto", "optimizer", "model"]

_NOTHING = Kind("no steps", "No module was called, so nothing was observed.")
_RULE = Kind("step rule", "{subject}")


class StepFinder:
    """The first step begins with the first module call, which leaves out the program's set-up.

    Once the program has made an optimizer, its optimizers end the steps. Until then, a step ends
    when a model is called again. After `steps` observed steps it stops itself, and calls `on_done`.
    """

    def __init__(
        self, *, steps: int | None, step_on: StepOn, on_done: Callable[[], None], **options: Any
    ) -> None:
        self._session = Session(Options(**options), steps)
        self._clock = self._session.clock
        self._clock.batches = self._batches = Batches(from_trainer=False)
        self._excluded_calls = ExcludedCalls(
            self._session.excluded, TRANSFORMERS | SAVERS, self._session.is_stepping
        )
        self.after_step: Callable[[], None] = lambda: None
        self._step_on = step_on
        self._on_done = on_done
        self._lock = threading.RLock()
        self._optimizers = Optimizers(self)
        self._called_again = CalledAgain(self._end_step)
        self._evaluations = Evaluations(self._session.excluded, self._optimizers.cycle.all)
        self._begun = False
        self._has_weights: dict[Site, bool] = {}
        self._late_range = contextlib.ExitStack()
        self._trial: int | None = None
        self._result: Profile | None = None

    def start(self, seconds_before: float = 0.0) -> "StepFinder":
        """The program has run for so long already."""
        self._session.run.seconds = seconds_before
        self._clock.is_observing = False
        try:
            self._session.attach(None)
        except BaseException:
            self._session.release()
            raise
        if self._step_on != "model":
            self._optimizers.start()
        self._excluded_calls.apply()
        self._session.calls.watch(self._on_call)
        return self

    def note_error(self, error: BaseException) -> None:
        with self._guarded():
            self._session.note_error(error)

    def finish(self) -> Profile:
        """Stops, if it has not yet, and returns the result."""
        with self._lock:
            self._optimizers.stop()
            self._result = self._result or self._stop()
            return self._result

    def so_far(self, use: Callable[[Profile], None]) -> None:
        """On any thread. It neither stops nor waits for the device, and `use` is no step's time."""
        with self._lock:
            profile = self._result or self._explained(self._session.build_profile(waits=False))
        self._session.run_unprofiled(lambda: use(profile))

    def _stop(self) -> Profile:
        clock, session = self._clock, self._session
        self._excluded_calls.undo()
        self._evaluations.end()
        self._end_trial()
        clock.drop_idle_time()  # what follows the last step is not part of one
        if not self._evaluations.has_trained and clock.index == 0:
            session.excluded.take_back(EVALUATION)  # with no training, it is what the program does
        session.detach()
        return self._explained(session.build_profile())

    def _explained(self, profile: Profile) -> Profile:
        if not self._begun:
            return replace(profile, caveats=(_NOTHING(),))
        return replace(profile, caveats=(_RULE(self._rule()), *profile.caveats))

    def _rule(self) -> str:
        if self._step_on != "optimizer":
            return "A step ends when a model is called again."
        if self._clock.index == 0:
            return "No optimizer stepped, so all is one step. --step-on model counts model calls."
        if self._clock.open_step_has_calls():
            return (
                "A step ends with an optimizer step. The module calls after the last one count as "
                "one more step; --steps leaves them out."
            )
        return "A step ends with an optimizer step."

    def on_optimizer_made(self) -> None:
        self._step_on = "optimizer"

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        with self._guarded():
            if not self._session.is_running:
                return
            self._late_range.close()
            self._evaluations.end()
            self._step_on = "optimizer"
            self._judge(optimizer) if self._begun else self._begin(in_step=False)

    def _judge(self, optimizer: Optimizer) -> None:
        clock, cycle = self._clock, self._optimizers.cycle
        if cycle.is_repeat(optimizer):
            clock.tick_at_mark()
            if self._trial is not None:
                clock.is_observing = clock.observes(clock.index)
        self._end_trial()
        verdict = cycle.judge(optimizer)
        if verdict == "ends" or clock.is_done:
            self._end_step()
        elif verdict == "late":
            clock.extend_last_step()
        else:
            clock.mark()
            if clock.index == 0 and clock.observes(1) != clock.is_observing:
                self._trial = self._session.begin_trial()

    def _end_trial(self) -> None:
        """Which step the work since the mark belongs to is known now, and so whether it counts."""
        if self._trial is not None:
            self._session.end_trial(self._trial)
            self._trial = None

    def _on_call(self, site: Site, *inputs: Any) -> None:
        with self._guarded():
            if not self._session.is_running:
                return
            if not self._begun:
                self._begin(in_step=self._optimizers.open_steps() > 0)
            if self._step_on == "optimizer":
                self._evaluations(site)
            elif self._is_model(site):
                self._called_again(site)
            if self._is_model(site) and not self._session.excluded.open:
                self._note_batch(site, inputs)

    def _note_batch(self, site: Site, inputs: Any) -> None:
        self._clock.has_called = True
        module = site.unwrapped().module()
        # In training, a call without gradients is a teacher's or a target's, on the same batch.
        if module is None or (self._step_on == "optimizer" and not torch.is_grad_enabled()):
            return
        if self._session.generating.is_open():
            self._batches.give_up(on_tokens=False)  # each token would count its sample again
        self._batches.add(site, module, *inputs, is_observed=self._clock.is_observing)

    def _begin(self, in_step: bool) -> None:
        self._begun = True
        self._clock.is_observing = self._clock.observes(0)
        self._session.follow_clock()
        self._clock.restart()
        if in_step:
            # The model runs in the step's closure, so the range that marks the phase was missed.
            self._late_range.enter_context(record_function("Optimizer.step#flopsx"))

    def _end_step(self) -> None:
        self._session.end_step()
        if self._clock.is_done:
            self.finish()
            self._on_done()
        else:
            self.after_step()

    def _is_model(self, site: Site) -> bool:
        """Losses and data transforms are modules too, and may be called many times a step."""
        if site not in self._has_weights:
            module = site.module()
            self._has_weights[site] = module is not None and any(True for _ in module.parameters())
        return self._has_weights[site]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """This runs inside the user's calls, where an error of ours would end their job."""
        try:
            with self._lock:
                yield
        except Exception as error:
            warn(f"a step may have been missed: {error!r}")
