"""A thread that watches the progress of one process."""

import _thread
import functools
import math
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.distributed.rank import Ranks
from flopsx.capture.hangs.groups import group_states, shortest_timeout
from flopsx.capture.hangs.stacks import Position, position_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.warning import warn
from flopsx.combine.ranks.hangs import diagnose
from flopsx.options import Options
from flopsx.reports.formats.console import tell
from flopsx.reports.summary.hang import describe_hang
from flopsx.result.cost import PHASES
from flopsx.result.parts.hang import EXCUSED, RankState

# By default a hang lasts so many usual steps, within these bounds, and at most half of the process
# groups' timeout. A job with very long steps still gets the fewest steps.
_USUAL_STEPS, _FEWEST_STEPS = 20, 3
_SHORTEST_SECONDS, _LONGEST_SECONDS = 30.0, 300.0
_LONGEST_TICK_SECONDS = 1.0


def start_hidden_thread(function: Callable[[], None]) -> None:
    """Start a thread that takes no signal, and that `threading.enumerate()` does not show."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(function, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class HangWatch(Probe):
    """`stuck` is set while there is no progress. `on_change` is called on the watching thread."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.stuck: RankState | None = None
        self.on_change: Callable[[], None] = self._tell
        self._timeout = math.inf
        self._generation = 0  # a thread ends once this has moved on

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.hang_after is not None

    @staticmethod
    def of(session: Any) -> "HangWatch":
        """Return a session's watch, after adding one if its options have not asked for it."""
        if HangWatch not in session.context.probes:
            session.add(HangWatch(session.context))
        watch: HangWatch = session.context.probe(HangWatch)
        return watch

    def limit(self) -> float:
        if (given := self.context.options.hang_after) is not None:
            return given
        usual = self.context.clock.log.usual_seconds()
        wanted = max(_USUAL_STEPS * usual, _SHORTEST_SECONDS) if usual else math.inf
        return max(min(wanted, _LONGEST_SECONDS, self._timeout / 2), _FEWEST_STEPS * usual)

    def start(self) -> None:
        if self.limit() != math.inf:
            native.log_collectives(self.context.recording)
            self._generation += 1
            start_hidden_thread(functools.partial(self._watch, self._generation))

    def before_stop(self) -> None:
        if self._is_progress_on_this_thread():
            self.stuck = None

    def stop(self) -> None:
        self._generation += 1

    def contribute(self, draft: Draft) -> None:
        if self.stuck and not draft.is_window:
            draft.fields |= {"state": self.stuck, "hang": diagnose([self.stuck])}

    def _is_progress_on_this_thread(self) -> bool:
        """A stop by the program ends a hang, but not one for a signal or for an error."""
        has_failed = sys.exc_info()[1] is not None or hasattr(sys, "last_value")
        return not (native.has_fatal_signal() or has_failed)

    def _progress(self) -> tuple[object, ...]:
        context = self.context
        counts = native.module_call_count(), native.work_so_far(context.recording)
        return context.clock.index, context.run.data, *counts

    def _watch(self, generation: int) -> None:
        """Excused time does not count toward a hang in whatever the process does next."""
        last = self._progress()
        progressed_at = excused_at = time.monotonic()
        try:
            while generation == self._generation:
                time.sleep(min(_LONGEST_TICK_SECONDS, self.limit() / 8))
                before, now, self._timeout = self.stuck, time.monotonic(), shortest_timeout()
                if (progress := self._progress()) != last:
                    last, progressed_at, excused_at, self.stuck = progress, now, now, None
                elif generation == self._generation:
                    position = self._position()
                    is_excused = position.activity in EXCUSED
                    excused_at = now if is_excused else excused_at
                    is_due = now - (progressed_at if is_excused else excused_at) >= self.limit()
                    self.stuck = self._state(position, now - progressed_at) if is_due else None
                if generation == self._generation and _differ(before, self.stuck):
                    self.on_change()
        except Exception as error:
            warn(f"hang detection has stopped, after {error!r}")

    def _position(self) -> Position:
        frames = sys._current_frames()
        stepping = frames.pop(self.context.stepping_thread, None)
        frames.pop(_thread.get_ident(), None)
        position = position_of(stepping) if stepping else Position(None, None, None, None, None)
        # On a GPU, backward runs on other threads. A server's model may, too.
        others = (position_of(each) for each in frames.values())
        busy = (each for each in others if each.module is not None or each.activity == "compiling")
        if position.module is None and (other := next(busy, None)):
            position = other._replace(phase=position.phase or other.phase)
        if position.activity in (None, "loading") and (excuse := self._excuse(position)):
            return position._replace(activity=excuse)
        return position

    def _state(self, position: Position, seconds: float) -> RankState:
        context, recording = self.context, self.context.recording
        site = context.sites.known(position.module)
        activity, phase, op = position.activity or "running", position.phase, None
        on_device = native.oldest_unfinished_op(recording)
        if running := on_device or native.running_op(recording):
            number, phase_number, op, communicates = running
            site, phase = context.sites.modules.get(number, site), PHASES[phase_number]
            activity = "communicating" if communicates else "device" if on_device else activity
            phase = None if (site, phase) == (None, "forward") else phase
        groups = group_states(recording)
        if any(group.calls and group.calls[-1].number > group.reached for group in groups):
            activity = "communicating" if activity == "communicating" else "device"
        rank = context.probe(Ranks).rank()
        state = RankState(rank and rank.number, seconds, activity, self._name_of(site), phase, op)
        return replace(state, file=position.file, line=position.line, groups=groups)

    def _excuse(self, position: Position) -> str | None:
        """Return the excluded region, or "idle", if that explains the lack of progress."""
        if self.context.excluded.has_region():
            return self.context.excluded.open[-1]
        site = self.context.sites.known(position.module)
        is_outside = site is None and position.activity is None and position.phase is None
        return (
            "idle" if is_outside and not native.has_run_backward(self.context.recording) else None
        )

    def _name_of(self, site: Site | None) -> str | None:
        branches = self.context.tree().branches if site else ()
        return next(
            (each.module for each in branches if site and each.site is site.unwrapped()), None
        )

    def _tell(self) -> None:
        if self.stuck and (hang := diagnose([self.stuck])):
            tell(describe_hang(hang))


def _differ(a: RankState | None, b: RankState | None) -> bool:
    return (a and a.activity) != (b and b.activity)
