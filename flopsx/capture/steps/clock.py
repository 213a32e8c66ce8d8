"""The step clock: which step is in progress, whether it is observed, and how long steps took."""

import math
import time

from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.native import native
from flopsx.capture.steps.batches import Batches
from flopsx.capture.steps.schedule import AutoSchedule, FixedSchedule
from flopsx.options import Every

# The last step keeps a pause of this length after its work, as the steps before it do.
_LONGEST_TAIL_SECONDS = 0.002


class StepClock:
    """Times steps. A step source calls `tick()` at the end of each, or `mark()` if it is unsure."""

    def __init__(
        self,
        recording: native.Recording,
        log: native.StepLog,
        skip: int,
        every: Every,
        limit: int | None,
    ) -> None:
        self._recording, self.log = recording, log
        self.batches: Batches | None = None
        self.skip = skip
        self.index = 0  # of the open step
        self.timeline: native.Timeline | None = None
        self._schedule = (
            AutoSchedule(log, limit) if every == "auto" else FixedSchedule(every, limit)
        )
        self.is_observing = self.observes(0)
        self._observed_steps = 0
        self._observed_seconds = 0.0
        self._samples: int | None = None
        self._tokens: int | None = None
        self._training_seconds = 0.0
        self._late_seconds = self._own_seconds = 0.0
        self._open_seconds = self._open_loading = self._open_compiling = 0.0
        self._open_calls = 0
        self.has_called = False  # a model ran in the open step; set by sources that see every call
        self._mark = (0.0, 0)
        self._resumed = (0.0, 0)
        self._idle_seconds = 0.0  # for how long the clock had run without work, at the last pause
        self._has_time = True  # the open step's time is known
        self._since: tuple[float, int] | None = None  # None while paused

    def observes(self, index: int) -> bool:
        return index >= self.skip and self._schedule.observes(index - self.skip)

    @property
    def is_running(self) -> bool:
        return self._since is not None

    @property
    def is_done(self) -> bool:
        return self._schedule.is_done(self.index - self.skip)

    def expect_device(self) -> None:
        """Tell the log the device, which it would otherwise learn from the first observed op."""
        if self.index <= self.skip and (device_type := accelerator_type()):
            self.log.expect_device(device_type)

    def resume(self) -> None:
        if self.timeline:
            self.timeline.resume()
        if self._since is None:
            self._since = self._resumed = (time.perf_counter(), native.module_call_count())
        self.log.resume()

    def pause(self) -> None:
        if self._since:
            idle, ran = native.idle_seconds(self._recording), time.perf_counter() - self._resumed[0]
            # The two clocks may differ a little.
            has_worked = idle < 0.99 * ran or native.module_call_count() != self._resumed[1]
            self._idle_seconds = min(idle, ran) if has_worked else self._idle_seconds + ran
        self._lap()
        self.log.pause()
        self._since = None
        if self.timeline:
            self.timeline.pause()

    def restart(self) -> None:
        """Begin the open step again now, and drop the time that it has taken so far."""
        self._since, self._open_calls = None, 0
        self._drop_open_time()
        if self.timeline:
            self.timeline.restart()
        self.resume()

    def count_call(self) -> None:
        self._open_calls += self.is_running

    def add_loading(self, seconds: float) -> None:
        """Count the last `seconds` as a wait for data."""
        self._open_loading += self.is_running * seconds

    def leave_out(self, seconds: float) -> None:
        """Count the last `seconds` as compiling, which delays the step but is not wall time."""
        if self.is_running:
            self._lap()
            rest = max(self._mark[0], self._open_seconds - seconds)
            self._open_compiling += self._open_seconds - rest
            self._open_seconds = rest

    def tick(self, samples: int | None = None, tokens: int | None = None) -> None:
        """End the current step now."""
        if self.index <= self.skip and not self.is_observing:
            self.expect_device()
        self.mark()
        self.tick_at_mark(samples, tokens)
        self.is_observing = self.observes(self.index)

    def note_own_time(self) -> None:
        """Note that the open step has so far been flopsx's own work of ending the last one."""
        if since := self._since:
            self._own_seconds = time.perf_counter() - since[0]

    def mark(self) -> None:
        """Save the current time as a possible end of the open step."""
        self._lap()
        self._mark = (self._open_seconds, self._open_calls)
        if self.timeline:
            self.timeline.mark()
        if self.batches:
            self.batches.mark()

    def tick_at_mark(self, samples: int | None = None, tokens: int | None = None) -> None:
        """End the step at the time saved by `mark()`. The caller must update `is_observing`."""
        index, observed = self.index, self.is_observing
        loading, compiling = self._open_loading, self._open_compiling
        self._observed_steps += observed
        self.index += 1
        seconds = self._close(*self._mark) + self._late_seconds + compiling
        self._training_seconds -= loading
        self._late_seconds = self._open_loading = self._open_compiling = 0.0
        self.has_called = False
        if self.batches:
            samples, tokens = self.batches.take_marked()
        if samples is not None:
            self._samples = (self._samples or 0) + observed * samples
        if tokens is not None:
            self._tokens = (self._tokens or 0) + observed * tokens
        own, self._own_seconds = self._own_seconds, 0.0
        self.log.end_step(index, seconds, observed, loading, compiling, samples, tokens, own)
        if observed:
            self._schedule.end_observed_step()

    def close_late_update(self) -> None:
        """Close the time since the last step as no step. The log adds it to the next step."""
        self.mark()
        self._late_seconds += self._close(*self._mark)
        self.has_called = False

    def drop_idle_time(self) -> None:
        """Drop the time since the last step ended, unless a module has run in it."""
        if not (self.open_step_has_calls() or self.has_called):
            self._drop_open_time()

    def drop_seconds(self, seconds: float = math.inf) -> None:
        """Take the last `seconds` out of the open step's host time. No device event is recorded."""
        self._lap()
        self.log.drop_lines(min(seconds, self._open_seconds))
        self._open_seconds = max(
            min(self._mark[0], self._open_seconds), self._open_seconds - seconds
        )

    def drop_wait(self, seconds: float) -> None:
        """Take a wait out of the open step, and out of the device's time for it."""
        self.drop_seconds(seconds)
        self.log.drop_device_time(seconds)

    def drop_open_step(self) -> None:
        """Forget the open step, which turned out to be no step."""
        self._lap()
        self._open_calls, self.has_called = 0, False
        self._drop_open_time()

    def drop_tail(self) -> None:
        """End the open step at its last module call, backward node or update, and pause."""
        self.pause()
        if (tail := min(self._idle_seconds, self._open_seconds)) < _LONGEST_TAIL_SECONDS:
            return
        self._open_seconds -= tail
        self.log.drop_lines(tail)
        # No device event marks that end, so a long tail leaves the device's time unknown.
        on_device = accelerator_type() and tail > self._open_seconds / 10
        self._has_time = not (on_device and self.index > self.skip)

    def extend_step(self, index: int, seconds: float) -> None:
        """Count a pause as part of the open step, or of one of the first steps."""
        if index == self.index:
            self._open_seconds += seconds
        else:
            self._observed_seconds += self.observes(index) * seconds
            self._training_seconds += seconds
            self.log.extend(index, seconds)

    def open_step_has_calls(self) -> bool:
        self._lap()
        return self.is_observing and (self._open_calls > 0 or self.has_called)

    def _open_step_counts(self) -> bool:
        """The open step counts as a step if it has called a module, or is the only one."""
        return self.open_step_has_calls() or (self.index == 0 and self.is_observing)

    def totals(self) -> tuple[int, float]:
        """Return the number of observed steps and their seconds, as if the profile ended now."""
        steps = self._observed_steps + self._open_step_counts()
        return steps, self._observed_seconds + self.is_observing * self._open_seconds

    def work(self) -> tuple[int | None, int | None]:
        """Return the samples and tokens of the observed steps."""
        if self.batches is None:
            return self._samples, self._tokens
        return self.batches.totals((self._samples, self._tokens), self._open_step_counts())

    def training_seconds(self) -> float:
        """Return the time of all steps, observed or not, without their waits for data."""
        self._lap()
        return max(0.0, self._training_seconds + self._open_seconds - self._open_loading)

    def open_step_facts(self) -> native.StepFacts | None:
        """Return what the log would record for the open step if the profile ended now."""
        if not (self._has_time and (self._open_step_counts() or self.has_called)):
            return None
        loading, compiling = self._open_loading, self._open_compiling
        seconds = self._open_seconds + self._late_seconds + compiling
        work = self.batches.of_open_step() if self.batches else (None, None)
        return native.StepFacts(self.index, seconds, self.is_observing, loading, compiling, *work)

    def _drop_open_time(self) -> None:
        self._open_seconds = self._open_loading = self._open_compiling = 0.0
        self.log.restart()

    def open_step(self) -> tuple[int, float] | None:
        """Return the open step's index and seconds, if `totals()` counts it."""
        return (self.index, self._open_seconds) if self._open_step_counts() else None

    def _lap(self) -> None:
        now = (time.perf_counter(), native.module_call_count())
        # The rest makes no call, so the GIL cannot pass to a thread that is taking a result.
        if since := self._since:
            self._since = now
            self._open_seconds += now[0] - since[0]
            self._open_calls += now[1] - since[1]

    def _close(self, seconds: float, calls: int) -> float:
        seconds = min(seconds, self._open_seconds)
        self._observed_seconds += self.is_observing * seconds
        if self.timeline:
            self.timeline.close(self.index - 1, seconds, self.is_observing)
        self._training_seconds += seconds
        self._open_seconds -= seconds
        self._open_calls -= calls
        self._mark = (0.0, 0)
        return seconds
