"""Keeps the passes that follow a program's last update out of the totals."""

import time

from flopsx.capture.native import native
from flopsx.capture.probe.context import Context

# Snapshots may take this many seconds, plus this share of the run.
_FREE_SECONDS, _SHARE = 0.05, 0.002


class LastStep:
    """Any step may turn out to have no update, so each begins with a snapshot to go back to.

    A large model with short steps gets a snapshot only now and then, and whenever a step has more
    model calls than any before it. What it leaves in the totals is then less than one step of many.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._began = time.perf_counter()
        self._spent = 0.0
        self._calls = self._most_calls = 0
        self._snapshot: native.Snapshot | None = None
        self.has_update = False

    def on_update(self, ends_step: bool) -> None:
        self._most_calls = max(self._most_calls, self._calls)
        self._calls, self._snapshot, self.has_update = 0, None, not ends_step

    def on_step(self) -> None:
        """The ops that follow an optimizer's step, such as a moving average, open the next step."""
        native.continue_update()  # the backward pass may have been in a skipped step
        if self._context.options.skip:
            self._take_snapshot()  # the first observed step had such ops too, so the last has none

    def on_model_call(self) -> None:
        self._calls += 1
        if self._calls in (1, self._most_calls + 1):
            self._take_snapshot(is_needed=self._calls > self._most_calls)

    def _take_snapshot(self, is_needed: bool = False) -> None:
        clock, now = self._context.clock, time.perf_counter()
        is_affordable = self._spent < _FREE_SECONDS + _SHARE * (now - self._began)
        if (
            not self._snapshot
            and clock.is_observing
            and clock.index
            and (is_needed or is_affordable)
        ):
            self._snapshot = self._context.copy_table()
            self._spent += time.perf_counter() - now

    def drop_open_step(self) -> None:
        self._context.last_step_end = self._snapshot
        self._context.clock.drop_open_step()
