"""The clock of the whole run, of which the steps are one part."""

import time

from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.steps.clock import StepClock
from flopsx.capture.steps.excluded import EVALUATION, SAVING, ExcludedPeriods
from flopsx.result.steps import RunTimes


class WholeRun:
    def __init__(self, clock: StepClock, excluded: ExcludedPeriods) -> None:
        self._clock = clock
        self._excluded = excluded
        self.seconds = 0.0  # before the latest start
        self._since: float | None = None
        self.data = self._compiling = self._idle = 0.0

    def start(self) -> None:
        self._since = time.perf_counter()

    def stop(self) -> None:
        self.seconds, self._since = self._seconds_so_far(), None

    @never_compiled
    def now(self) -> float:
        """Read a clock that stops during compiling, so that no second is counted twice."""
        return time.perf_counter() - self._compiling

    def add_loading(self, seconds: float) -> None:
        if not self._excluded.has_region():  # an evaluation's data is part of it
            self.data += seconds
            self._clock.add_loading(seconds)

    def add_compiling(self, seconds: float) -> None:
        self._compiling += seconds
        self._clock.leave_out(seconds)
        self._excluded.leave_out(seconds)

    def add_own_work(self, seconds: float) -> None:
        """Take the last `seconds`, which were flopsx's, out of the step and any excluded period."""
        if self._clock.is_running:
            self._clock.drop_wait(seconds)
        self._excluded.leave_out(seconds)

    def add_idle(self, seconds: float) -> None:
        self._idle += seconds
        self._clock.drop_wait(seconds)

    def times(self) -> RunTimes:
        """The time of the steps is given as `training`. StepFigures knows if it was inference."""
        evaluation, saving = map(self._excluded.seconds_of, (EVALUATION, SAVING))
        parts = self._clock.training_seconds(), self.data, evaluation, saving, self._compiling
        other = max(0.0, self._seconds_so_far() - sum(parts) - self._idle)
        return RunTimes(*parts, other, idle=self._idle)

    def _seconds_so_far(self) -> float:
        return self.seconds + (0.0 if self._since is None else time.perf_counter() - self._since)
