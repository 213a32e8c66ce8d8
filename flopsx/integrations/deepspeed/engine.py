"""Makes a DeepSpeed engine use flopsx for its "flops_profiler" section.

The engine tells its own profiler of forward only, and asks for a report at each micro-batch. So
its `forward`, `backward` and `step` are wrapped, on the instance, to see one whole optimizer step.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.warning import warn
from flopsx.facade import Profile
from flopsx.integrations.deepspeed.config import read_config
from flopsx.integrations.deepspeed.schedule import Schedule
from flopsx.integrations.deepspeed.summary import StepTimes


class EngineProfiler:
    """Made by `attach()`. It takes the place of `engine.flops_profiler`."""

    # The forward totals, set when `profile_step` has ended.
    flops: int
    macs: int
    params: int

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        # Use the parsed config: `engine.config` may be base64, or a file that has changed since.
        self._schedule = Schedule(engine.module, read_config(engine._config._param_dict))
        self._times = StepTimes()
        self._opened_in_eval = False
        self._steps = self._backwards = 0
        self._ran_forward = False
        config = self._schedule.config
        if not config.enabled:
            return
        if engine.global_steps > config.profile_step:
            warn(
                f"nothing will be profiled: profile_step is {config.profile_step}, and the engine "
                f"is at step {engine.global_steps} already."
            )
        for name in ("forward", "backward", "step"):
            original = getattr(engine, name)
            wrapper = functools.partial(self._guarded, getattr(self, f"_{name}"), original)
            setattr(engine, name, functools.update_wrapper(wrapper, original))

    @property
    def profile(self) -> Profile | None:
        """This rank's profile of `profile_step`, once that step has ended."""
        return self._schedule.profile

    # The engine calls these four itself, on rank 0.

    def start_profile(self, ignore_list: object = None) -> None:
        """Do nothing: the profile began before the model's call."""

    def stop_profile(self) -> None:
        """Do nothing: the backward pass is still to come."""

    def print_model_profile(self, **_: object) -> None:
        """Do nothing: the report is printed after the last micro-batch."""

    def end_profile(self) -> None:
        """Do nothing: the profile ends when the engine's `step` has returned."""

    @only_callees_compiled
    def _guarded(self, wrapper: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(*args, **kwargs)
        except BaseException:
            self._schedule.abandon()
            raise

    @only_callees_compiled
    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._open()
        self._ran_forward = True
        return self._timed("forward", original, args, kwargs)

    @only_callees_compiled
    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._opened_in_eval = False
        self._backwards += self._ran_forward  # a second loss of one forward is no micro-batch
        self._ran_forward = False
        return self._timed("backward", original, args, kwargs)

    @only_callees_compiled
    def _step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine, schedule = self._engine, self._schedule
        if not schedule.is_open:
            return original(*args, **kwargs)
        self._opened_in_eval = False
        self._steps += 1
        # Accelerate calls only backward() for each micro-batch, and some loops only step().
        self._times.micro_batches = max(self._steps, self._backwards)
        if _updates_weights(engine):
            schedule.check_gradients(engine, self._times)  # before ZeRO's own assert
        before = engine.global_steps
        result = self._timed("step", original, args, kwargs)
        if engine.global_steps != before:
            schedule.finish(engine, self._times)
            if schedule.profile is not None:
                root = schedule.profile[""]
                self.flops, self.macs = root.forward.flops or 0, root.forward.macs or 0
                self.params = root.params or 0
        return result

    @never_compiled
    def _open(self) -> None:
        """Start the step's profile. An evaluation before its first training call is left out."""
        training = self._engine.module.training
        if self._opened_in_eval and training:
            self._schedule.abandon()
        if not self._schedule.is_open and torch.is_grad_enabled():
            self._schedule.open(self._engine.global_steps)
            self._times = StepTimes()
            self._steps = self._backwards = 0
            self._opened_in_eval = not training

    @only_callees_compiled
    def _timed(
        self, part: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self._schedule.is_open:
            return function(*args, **kwargs)
        began = self._now()
        result = function(*args, **kwargs)
        setattr(self._times, part, getattr(self._times, part) + self._now() - began)
        return result

    @never_compiled
    def _now(self) -> float:
        if self._schedule.is_profiling and accelerator_type():
            torch.accelerator.synchronize()
        return time.perf_counter()


def _updates_weights(engine: Any) -> bool:
    """Whether the coming `step()` does. Without managed accumulation, each one does."""
    managed = getattr(engine, "managed_gradient_accumulation", None)
    return bool(engine.is_gradient_accumulation_boundary()) or not (managed is None or managed())


def attach(engine: Any) -> EngineProfiler:
    """Make an engine from `deepspeed.initialize` profile with flopsx. Call this on every rank."""
    kinds = {base.__name__ for base in type(engine).__mro__}
    if "DeepSpeedEngine" not in kinds:
        raise TypeError(
            "attach() takes the engine, the first item that deepspeed.initialize() returns, not "
            f"{type(engine).__name__}. For a plain training loop, use from_config(model, config)"
        )
    if "PipelineEngine" in kinds:
        raise TypeError(
            "a PipelineEngine does not report through its flops profiler. Put "
            "flopsx.profile(engine) around train_batch() instead"
        )
    if engine.autotuning_enabled():
        raise ValueError("autotuning needs DeepSpeed's own profiler: turn it off, or do not attach")
    if not isinstance(vars(engine).get("flops_profiler"), EngineProfiler):
        engine.flops_profiler = EngineProfiler(engine)
    profiler: EngineProfiler = engine.flops_profiler
    return profiler
