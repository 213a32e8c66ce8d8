"""A callback for Transformers' Trainer."""

from typing import Any

from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback

from flopsx.capture.memory.allocations import is_out_of_memory
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.frames import RunningCall, calling_frames
from flopsx.capture.probe.heap import with_subclasses
from flopsx.capture.probe.patches import Method, Patch, in_classes
from flopsx.capture.steps.sources.excluded_calls import TRANSFORMERS
from flopsx.capture.steps.sources.trainer import TrainerSteps
from flopsx.capture.warning import warn
from flopsx.integrations.training import ProfilingCallback

__all__ = ["FlopsxCallback"]

# What the training loop calls. Older releases of Transformers, and subclasses, lack the first.
_LOOP_METHODS = (
    "_run_epoch",
    "get_batch_samples",
    "training_step",
    "_maybe_log_save_evaluate",
    "evaluate",
    "_finalize_training",
)


class FlopsxCallback(ProfilingCallback, TrainerCallback):
    """Adds flopsx's live figures to each training log, and writes the reports at the end.

    They go to `directory`, or else to the trainer's `output_dir`. `skip` and `every` choose among
    optimizer steps, and `peaks` is as for `Profile.with_peaks()`. `ranks` are those that are
    profiled. The other options are those of `flopsx.profile()`.
    """

    _depth = 0  # of the calls of the loop's methods

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._covers(args.process_index):
            # Any callback may ask for an evaluation, after this one has been told of a step's end.
            self._begin(given["model"], args.output_dir, TRANSFORMERS, self._patches())
            self._go_before_loggers()
            # A subclass's own loop may raise outside all of the wrapped methods.
            loops = (each for each in calling_frames() if each.f_code.co_name == "train")
            if (source := self._source) and (frame := next(loops, None)):
                RunningCall(frame, lambda _: self._write_if_running(source))

    def _patches(self) -> list[Patch]:
        from transformers.trainer import Trainer  # slow to import, but loaded once training begins

        kinds = {base for each in with_subclasses(Trainer) for base in each.__mro__}
        return [
            *in_classes(kinds, "training_step", self._train),
            *(patch for name in _LOOP_METHODS for patch in in_classes(kinds, name, self._call)),
            *in_classes([CallbackHandler], "call_event", self._call),
            Patch("accelerate.optimizer", "AcceleratedOptimizer", "step", self._call),
        ]

    @only_callees_compiled
    def _call(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Write the files if an error leaves the loop, since Transformers tells no callback."""
        depth = self._depth
        try:
            self._depth = depth + 1
            return method(*args, **kwargs)
        except BaseException as error:
            # The trainer may recover from a lack of memory, but its cause is known only now.
            if depth == 0 or (self._options.memory and is_out_of_memory(error)):
                self._write_if_running(self._source)
            raise
        finally:
            self._depth = depth

    @never_compiled
    def _write_if_running(self, source: TrainerSteps | None) -> None:
        if source is not None and source is self._source and source.is_running:
            self._write()  # if training goes on, the next step resumes the profile

    @never_compiled
    def _on_training_step(
        self, source: TrainerSteps, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        source.add_batch(args[2] if len(args) > 2 else kwargs.get("inputs"))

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
        events = (each for each in calling_frames() if each.f_code.co_name == "call_event")
        callers = (each.f_locals.get("self") for each in events)
        handler = next((each for each in callers if isinstance(each, CallbackHandler)), None)
        if handler is None:
            warn("the trainer's loggers were not found, so only state.log_history gets the rates")
            return
        # A new list, since the handler is going through the old one.
        handler.callbacks = sorted(
            handler.callbacks,
            key=lambda each: (not isinstance(each, DefaultFlowCallback), each is not self),
        )
