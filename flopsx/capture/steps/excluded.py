"""Periods of a program that are part of no step, such as an evaluation."""

import time
from collections.abc import Callable

from flopsx.capture.modules.sites import Sites
from flopsx.capture.native import native
from flopsx.capture.steps.clock import StepClock

EVALUATION = "evaluation"
SAVING = "saving"
UNNAMED = ""  # has no region


class ExcludedPeriods:
    """During an excluded period the step clock is paused, and work counts only for its region.

    Periods may overlap. The one that began last gets the time and the work.
    """

    def __init__(
        self,
        recording: native.Recording,
        sites: Sites,
        clock: StepClock,
        on_change: Callable[[], None],
    ) -> None:
        self._recording = recording
        self._sites = sites
        self._clock = clock
        self.open: list[str] = []
        self.seconds: dict[str, float] = {}
        self._on_change = on_change
        self._since = 0.0
        self._provisionals: dict[str, int] = {}

    def begin(self, name: str, provisional: int | None = None) -> None:
        """`provisional` is the region of a period that `count_in_step()` may yet give to a step."""
        if provisional is not None:
            self._provisionals[name] = provisional
        elif not self.open:
            self._clock.drop_idle_time()  # such as the time to start the evaluation's loader
        self._change([*self.open, name])

    def end(self, name: str) -> None:
        if name in self.open:
            rest = self.open[::-1]
            rest.remove(name)
            self._change(rest[::-1])
            self._provisionals.pop(name, None)

    def end_all(self) -> None:
        self._change([])
        self._provisionals.clear()

    def has_region(self) -> bool:
        return any(self.open[-1:])

    def leave_out(self, seconds: float) -> None:
        """Take the last `seconds` out of the current period."""
        self._since = min(self._since + seconds, time.perf_counter())

    def seconds_of(self, name: str) -> float:
        so_far = time.perf_counter() - self._since if self.open[-1:] == [name] else 0.0
        return self.seconds.get(name, 0.0) + so_far

    def count_in_step(self, name: str, provisional: int, index: int, seconds: float) -> None:
        """Count a provisional region's work and seconds in the step with this index."""
        region = self._sites.regions[provisional]
        region.name, region.is_in_steps = UNNAMED, True
        self._clock.extend_step(index, seconds)
        if (rest := self.seconds.pop(name, 0.0) - seconds) > 1e-9:
            self.seconds[name] = rest

    def _change(self, names: list[str]) -> None:
        before, after = self.open[-1:], names[-1:]
        self.open = names
        if before == after:
            return
        started, self._since = self._since, time.perf_counter()
        for name in before:
            self.seconds[name] = self.seconds.get(name, 0.0) + self._since - started
            self._recording.set_excluded(self._region_of(name), False)
        for name in after:
            self._recording.set_excluded(self._region_of(name), True)
        self._clock.pause() if after else self._clock.resume()
        self._on_change()

    def _region_of(self, name: str) -> int:
        return self._provisionals.get(name) or self._sites.of_excluded(name)
