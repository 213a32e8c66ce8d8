"""Finds the ends of training steps from the steps of a program's optimizers."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled, runs_while_tracing
from flopsx.capture.probe.frames import calling_frames
from flopsx.capture.probe.patches import Method, Patch, followed_by
from flopsx.capture.steps.updates import GRAD_SCALER

# What an optimizer's step means for the current training step. "late" is for an optimizer that
# steps less often than the others, and whose work belongs to the step that has just ended.
Verdict = Literal["may end", "ends", "late"]

_traced_steps = 0  # how often torch.compile has traced an optimizer's step


@runs_while_tracing
def _note_traced_step() -> None:
    global _traced_steps
    _traced_steps += 1


class OptimizerCycle:
    """A step ends when each awaited optimizer has stepped, and none steps twice in it.

    At first all optimizers are awaited. When one steps twice, those that have not stepped in
    between are idle or slower, and are no longer awaited.
    """

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # The awaited ones that have not stepped. A program may have thousands of optimizers.
        self._missing: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizer: Optimizer) -> None:
        for each in (self.all, self._awaited, self._missing):
            each.add(optimizer)

    def note_inner_step(self, optimizer: Optimizer) -> None:
        """Stop awaiting an optimizer that steps inside another optimizer's step."""
        self._awaited.discard(optimizer)
        self._missing.discard(optimizer)

    def is_repeat(self, optimizer: Optimizer) -> bool:
        """Return True if it has stepped already, so a step ended at the previous optimizer step."""
        if optimizer not in self._stepped:
            return False
        self._awaited, self._stepped = self._stepped, weakref.WeakSet()
        self._missing = self._awaited.copy()
        return True

    def judge(self, optimizer: Optimizer) -> Verdict:
        self._stepped.add(optimizer)
        if not self._awaited:
            self._awaited.add(optimizer)
        if optimizer not in self._awaited:
            return "may end" if len(self._missing) < len(self._awaited) else "late"
        self._missing.discard(optimizer)
        if self._missing:
            return "may end"
        self._stepped.clear()
        self._missing = self._awaited.copy()
        return "ends"


class Optimizers(Probe):
    """Calls `on_made` when the program makes an optimizer, and `on_update` after each step."""

    def __init__(
        self, context: Context, on_made: Callable[[], None], on_update: Callable[[Optimizer], None]
    ) -> None:
        made = Patch(Optimizer.__module__, "Optimizer", "__init__", followed_by(self._made))
        scaled = Patch(*GRAD_SCALER, "_maybe_opt_step", self._scaled_step)
        super().__init__(context, [made, scaled])
        self.cycle = OptimizerCycle()
        self._on_made, self._on_update = on_made, on_update
        self._hooks: list[Any] = []
        self._step_code: object = None
        self._steps = 0
        self._traced_steps = _traced_steps
        self._versions: int | None = None

    def start(self) -> None:
        global _listener
        super().start()
        _listener = self
        self._hooks.append(register_optimizer_step_pre_hook(_before))
        self._hooks.append(register_optimizer_step_post_hook(_after))

    def stop(self) -> None:
        global _listener
        super().stop()
        _listener = None if _listener is self else _listener
        if not self.open_steps():  # otherwise torch is iterating over its hooks
            for hook in self._hooks:
                hook.remove()

    def open_steps(self) -> int:
        """Count the optimizer steps on the stack. A counter would miss those that raised."""
        return sum(frame.f_code is self._step_code for frame in calling_frames())

    def _made(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        if type(optimizer).__hash__ is not None:
            self.cycle.add(optimizer)
            self._on_made()

    def has_compiled_update(self) -> bool:
        """Whether a compiled step, which runs no hook, has changed the weights meanwhile."""
        if _traced_steps == self._traced_steps:
            return False
        groups = (group for each in list(self.cycle.all) for group in each.param_groups)
        before = self._versions
        self._versions = sum(each._version for group in groups for each in group["params"])
        return before != self._versions and (before is not None or not self._steps)

    @only_callees_compiled
    def _scaled_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        """GradScaler skips the update after an overflow, but the iteration is still a step."""
        before = self._steps
        result = step(*args, **kwargs)
        if self._steps == before and len(args) > 1:
            self._skipped(args[1])
        return result

    @never_compiled
    def _skipped(self, optimizer: Optimizer) -> None:
        if not self.open_steps():
            self._on_update(optimizer)

    def _on_step_end(self, optimizer: Optimizer, caller: FrameType) -> None:
        self._steps, self._versions = self._steps + 1, None
        # A subclass's step() calls its base's, and a wrapper's that of the optimizer that it holds.
        outer = caller.f_back
        while outer is not None and outer.f_code is not caller.f_code:
            outer = outer.f_back
        if outer is None:
            self._on_update(optimizer)
        elif optimizer not in outer.f_locals.get("args", ())[:1]:
            self.cycle.note_inner_step(optimizer)


# cloudpickle copies torch's hooks with a script's optimizer class, so they must not be methods.
# torch.compile traces them with an optimizer's step, and must find nothing in them.
_listener: Optimizers | None = None


@never_compiled
def _before(*_: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        _note_traced_step()
    elif _listener:
        _listener._step_code = sys._getframe(1).f_code


@never_compiled
def _after(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and _listener:
        _listener._on_step_end(optimizer, sys._getframe(1))
