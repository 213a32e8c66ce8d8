"""Finds the ends of training steps from the steps of a program's optimizers."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flopsx.capture.compile.uncompiled import never_compiled
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, followed_by

# What an optimizer's step means for the current training step. "late" is for an optimizer that
# steps less often than the others, and whose work belongs to the step that has just ended.
Verdict = Literal["may end", "ends", "late"]


class OptimizerCycle:
    """A step ends when each awaited optimizer has stepped, and none steps twice in it.

    At first all optimizers are awaited. When one steps twice, those that have not stepped in
    between are idle or slower, and are no longer awaited.
    """

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizer: Optimizer) -> None:
        self.all.add(optimizer)
        self._awaited.add(optimizer)

    def note_inner_step(self, optimizer: Optimizer) -> None:
        """Stop awaiting an optimizer that steps inside another optimizer's step."""
        self._awaited.discard(optimizer)

    def is_repeat(self, optimizer: Optimizer) -> bool:
        """Return True if it has stepped already, so a step ended at the previous optimizer step."""
        if optimizer not in self._stepped:
            return False
        self._awaited, self._stepped = self._stepped, weakref.WeakSet()
        return True

    def judge(self, optimizer: Optimizer) -> Verdict:
        self._stepped.add(optimizer)
        if not self._awaited:
            self._awaited.add(optimizer)
        if optimizer not in self._awaited:
            return "may end" if self._awaited & self._stepped else "late"
        if not self._awaited <= self._stepped:
            return "may end"
        self._stepped.clear()
        return "ends"


class Optimizers(Probe):
    """Calls `on_made` when the program makes an optimizer, and `on_update` after each step."""

    def __init__(
        self, context: Context, on_made: Callable[[], None], on_update: Callable[[Optimizer], None]
    ) -> None:
        made = Patch(Optimizer.__module__, "Optimizer", "__init__", followed_by(self._made))
        super().__init__(context, [made])
        self.cycle = OptimizerCycle()
        self._on_made, self._on_update = on_made, on_update
        self._hooks: list[Any] = []
        self._step_code: object = None

    def start(self) -> None:
        super().start()
        self._hooks.append(register_optimizer_step_pre_hook(self._before))
        self._hooks.append(register_optimizer_step_post_hook(self._after))

    def stop(self) -> None:
        super().stop()
        if not self.open_steps():  # otherwise torch is iterating over its hooks
            for hook in self._hooks:
                hook.remove()

    def open_steps(self) -> int:
        """Count the optimizer steps on the stack. A counter would miss those that raised."""
        frame: FrameType | None = sys._getframe()
        count = 0
        while frame is not None:
            count += frame.f_code is self._step_code
            frame = frame.f_back
        return count

    def _made(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        if type(optimizer).__hash__ is not None:
            self.cycle.add(optimizer)
            self._on_made()

    @never_compiled
    def _before(self, *_: Any) -> None:
        self._step_code = sys._getframe(1).f_code

    @never_compiled
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass's step() calls its base's, and a wrapper's that of the optimizer that it holds.
        caller = sys._getframe(1)
        outer = caller.f_back
        while outer is not None and outer.f_code is not caller.f_code:
            outer = outer.f_back
        if outer is None:
            self._on_update(optimizer)
        elif optimizer not in outer.f_locals.get("args", ())[:1]:
            self.cycle.note_inner_step(optimizer)
