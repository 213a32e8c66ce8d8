"""The trigger that finds boundaries at the steps of a program's optimizers."""

import sys
import weakref
from types import FrameType
from typing import Any, Literal, Protocol

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from flopsx.capture.compile.uncompiled import never_compiled
from flopsx.capture.probe.patches import Method, Patch, Patches

# What an optimizer's step says of the open step. It goes on, and may end here; it ends here; or the
# optimizer is one of the slower kind, whose work belongs to the step before.
Verdict = Literal["may end", "ends", "late"]


class Listener(Protocol):
    def on_optimizer_made(self) -> None: ...
    def on_optimizer_step(self, optimizer: Optimizer) -> None: ...


class OptimizerCycle:
    """A step ends when each awaited optimizer has stepped, and none steps twice in it.

    At first all are awaited. One that another overtakes is idle or slower, and no longer is.
    """

    def __init__(self) -> None:
        self.all: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizer: Optimizer) -> None:
        self.all.add(optimizer)
        self._awaited.add(optimizer)

    def note_inner_step(self, optimizer: Optimizer) -> None:
        """It steps within another's step, which speaks for it."""
        self._awaited.discard(optimizer)

    def is_repeat(self, optimizer: Optimizer) -> bool:
        """If so, a step ended at the last optimizer step before this one."""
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


class Optimizers:
    """Tells a listener of each optimizer that is made, and of each outermost step."""

    def __init__(self, listener: Listener) -> None:
        self.cycle = OptimizerCycle()
        self._listener = listener
        self._patches = Patches([Patch(Optimizer.__module__, "Optimizer", "__init__", self._made)])
        self._hooks: list[Any] = []
        self._step_code: object = None

    def start(self) -> None:
        self._patches.apply()
        self._hooks.append(register_optimizer_step_pre_hook(self._before))
        self._hooks.append(register_optimizer_step_post_hook(self._after))

    def stop(self) -> None:
        self._patches.undo()
        if not self.open_steps():  # or else torch is going through its hooks
            for hook in self._hooks:
                hook.remove()

    def open_steps(self) -> int:
        """Read off the stack, since no hook tells of a step that raised."""
        frame: FrameType | None = sys._getframe()
        count = 0
        while frame is not None:
            count += frame.f_code is self._step_code
            frame = frame.f_back
        return count

    @never_compiled
    def _made(self, initialize: Method, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        if type(optimizer).__hash__ is not None:
            self.cycle.add(optimizer)
            self._listener.on_optimizer_made()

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
            self._listener.on_optimizer_step(optimizer)
        elif optimizer not in outer.f_locals.get("args", ())[:1]:
            self.cycle.note_inner_step(optimizer)
