"""A callback for Lightning's Trainer."""

import importlib
from typing import Any

from flopsx.capture.probe.patches import in_classes
from flopsx.capture.steps.excluded import EVALUATION, SAVING
from flopsx.integrations.training import ProfilingCallback

__all__ = ["FlopsxCallback"]


def _callback_classes() -> list[type]:
    """Lightning comes under two names, and a trainer only takes the callbacks of its own."""
    found: list[type] = []
    errors = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            package = importlib.import_module(name)
        except Exception as error:  # the package that the program does not use may be broken
            errors.append(error)
        else:
            # Lightning 2 rejects the hooks of version 1.
            if not (found and package.__version__.startswith(("0.", "1."))):
                found.append(package.Callback)
    if not found:
        raise errors[0]
    return list(dict.fromkeys(found))


class FlopsxCallback(ProfilingCallback, *_callback_classes()):  # type: ignore[misc]
    """Logs flopsx's live figures every `log_every_n_steps`, and writes the reports at the end.

    They go to `directory`, or else to the first logger's folder. `skip` and `every` choose among
    optimizer steps, and `peaks` is as for `Profile.with_peaks()`. `ranks` are those that are
    profiled. The other options are those of `flopsx.profile()`.
    """

    _global_step = 0
    _steps = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        directory = trainer.log_dir  # a broadcast, so every rank has to ask
        if self._covers(trainer.global_rank):
            self._global_step = self._steps = trainer.global_step
            # A save of the weights alone calls no hook of a callback's.
            savers = (each for each in type(trainer).__mro__ if "save_checkpoint" in vars(each))
            saves = [(each.__module__, each.__name__, "save_checkpoint") for each in savers]
            steps = in_classes(type(trainer.strategy).__mro__, "training_step", self._train)
            directory = directory or trainer.default_root_dir
            self._begin(module, directory, dict.fromkeys(saves, SAVING), steps)

    def on_train_batch_start(
        self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._resume()
        if self._source is not None:
            self._source.add_batch(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._global_step:
            return  # gradients are being accumulated
        self._global_step = trainer.global_step
        self._steps += 1
        self._step(self._steps)
        interval = trainer.log_every_n_steps
        is_due = trainer.loggers and interval and self._steps % interval == 0
        if is_due and (metrics := self._metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._steps - 1)

    def on_validation_start(self, *_: Any) -> None:
        self._exclude(EVALUATION)

    def on_validation_end(self, *_: Any) -> None:
        if self._source is not None:
            self._source.include(EVALUATION)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._exclude()

    def on_train_end(self, *_: Any) -> None:
        self._end()

    def on_exception(self, *_: Any) -> None:
        self._end()
