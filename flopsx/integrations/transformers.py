"""A callback for Transformers' Trainer."""

import sys
from typing import Any

from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.probe.heap import with_subclasses
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.steps.sources.excluded_calls import TRANSFORMERS, Place
from flopsx.capture.warning import warn
from flopsx.integrations.training import ProfilingCallback

__all__ = ["FlopsxCallback"]


def _allocating() -> list[Place]:
    """Return the methods in which a trainer allocates. A subclass may have a step of its own."""
    from transformers.trainer import Trainer  # slow to import, but loaded once training begins

    return [("accelerate.optimizer", "AcceleratedOptimizer", "step")] + [
        (kind.__module__, kind.__name__, method)
        for kind in with_subclasses(Trainer)
        if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
        for method in ("training_step", "evaluate")
        if method in vars(kind)
    ]


class FlopsxCallback(ProfilingCallback, TrainerCallback):
    """Adds flopsx's live figures to each training log, and writes the reports at the end.

    They go to `directory`, or else to the trainer's `output_dir`. `skip` and `every` choose among
    optimizer steps, and `peaks` is as for `Profile.with_peaks()`. `ranks` are those that are
    profiled. The other options are those of `flopsx.profile()`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._covers(args.process_index):
            # Any callback may ask for an evaluation, after this one has been told of a step's end.
            batches = Patch("transformers.trainer", "Trainer", "training_step", self._train)
            self._begin(given["model"], args.output_dir, TRANSFORMERS, [batches], _allocating())
            self._go_before_loggers()

    @passes_through
    def _train(self, training_step: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._source is not None:
            self._source.add_batch(args[2] if len(args) > 2 else kwargs.get("inputs"))
        return training_step(*args, **kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._resume()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step(state.global_step)
        if control.should_evaluate or control.should_save:
            self._exclude()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._exclude()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given.get("logs") or {}
        if "loss" in logs:
            metrics = self._metrics()
            logs.update(metrics)
            if state.log_history:
                state.log_history[-1].update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def _go_before_loggers(self) -> None:
        """Move this callback ahead of the loggers, which would miss what it adds to a log.

        Transformers gives a callback neither the trainer nor the list of callbacks. The handler
        that holds the list is this callback's caller, so it is found on the stack.
        """
        frame: Any = sys._getframe()
        while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
            frame = frame.f_back
        if frame is None:
            warn("the trainer's loggers were not found, so only state.log_history gets the rates")
            return
        handler = frame.f_locals["self"]
        # A new list, since the handler is going through the old one.
        handler.callbacks = sorted(
            handler.callbacks,
            key=lambda each: (not isinstance(each, DefaultFlowCallback), each is not self),
        )
