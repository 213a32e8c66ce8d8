"""Lets a DeepSpeed config drive the profiling of a plain training loop."""

from torch import nn

from flopsx.capture.source import check_model
from flopsx.capture.warning import warn
from flopsx.facade import Profile
from flopsx.integrations.deepspeed.config import Config, ConfigSource, read_config
from flopsx.integrations.deepspeed.schedule import Schedule


class LoopProfiler:
    """Made by `from_config()`. Step 0 begins when it is made."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self._schedule = Schedule(model, config)
        self._steps = 0
        self._closed = False
        self._schedule.open(0)

    @property
    def profile(self) -> Profile | None:
        """The profile of `profile_step`, once that step has ended."""
        return self._schedule.profile

    def step(self) -> None:
        """Mark the end of an optimizer step."""
        if self._closed:
            raise RuntimeError("step() was called after close()")
        self._steps += 1
        try:
            self._schedule.check_gradients()
            self._schedule.finish()
            self._schedule.open(self._steps)
        except BaseException:
            self._schedule.abandon()
            raise

    def close(self) -> None:
        self._schedule.abandon()
        config = self._schedule.config
        if config.enabled and self._steps <= config.profile_step and not self._closed:
            warn(
                f"nothing was profiled: profile_step is {config.profile_step}, counted from 0, and "
                f"step() was called {self._steps} times."
            )
        self._closed = True

    def __enter__(self) -> "LoopProfiler":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed |= kind is not None  # the user's error needs no warning beside it
        self.close()


def from_config(model: nn.Module, config: ConfigSource) -> LoopProfiler:
    """Profile the step that the "flops_profiler" section names. `config` is a dict or a path.

    Use it in a `with` block around the loop, and call its `step()` after each optimizer step.
    """
    check_model(model)
    return LoopProfiler(model, read_config(config))
