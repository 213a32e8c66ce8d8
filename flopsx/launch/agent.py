"""Profiles one process of a job, and hands the profile over from time to time and at the end."""

import contextlib
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import ModuleType

import flopsx
from flopsx.capture.distributed.rank import Ranks
from flopsx.capture.exits import before_exit, poll_signals
from flopsx.capture.hangs.watch import HangWatch, start_hidden_thread
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.steps.sources.finder import StepFinder
from flopsx.launch.handover import Handover, Status
from flopsx.options import Options
from flopsx.reports.formats.console import tell
from flopsx.result.profile import ProfileData
from flopsx.storage.document import dumps

_TICK_SECONDS = 0.25
# Handovers come at multiples of a power of two on the wall clock, so that all ranks pause together.
# The period grows with the run.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 2, 32
# How long to wait for a step to end. After that the program is idle, stuck or in a long step.
_PATIENCE_SECONDS = 1.0

_boot: ModuleType | None = None


def prepare() -> None:
    """Load what the program may use of flopsx, while imports are sure to find the libraries."""
    for name in flopsx.__all__:
        getattr(flopsx, name)


@never_compiled
def start(boot: ModuleType) -> None:
    global _boot
    if _boot is None:
        os.register_at_fork(after_in_child=boot.restart)
    _boot = boot
    try:
        agent = Agent(Handover(boot.FOLDER), boot.STARTED)
    except FileNotFoundError:
        return  # the launcher has ended, and this process has outlived it
    except Exception as error:
        tell(f"profiling could not start: {error}. The program goes on without it.")
        return
    before_exit(agent.finish)
    start_hidden_thread(agent.send_heartbeats)


class Agent:
    def __init__(self, handover: Handover, started: float) -> None:
        settings = handover.settings()
        self._handover, self._save_every = handover, settings.save_every
        self._process_started, self._agent_started = started, time.time()
        self._saved: float | None = None
        self._due: float | None = None  # since when a profile has been wanted
        self._is_final = False
        self._lock = threading.RLock()
        self._finder = finder = StepFinder(
            Options(**settings.options),
            settings.steps,
            settings.step_on,
            self._after_step,
            self._agent_started - started,
        )
        self._watch = HangWatch.of(finder)
        self._watch.on_change = self._hand_over
        finder.start()

    def send_heartbeats(self) -> None:
        """Runs on a thread of its own, until the profile is final or the launcher is gone."""
        with contextlib.suppress(FileNotFoundError):
            while not self._is_final:
                self._write_status()
                time.sleep(_TICK_SECONDS)
                poll_signals()
                now, saved = time.time(), self._saved or self._agent_started
                period = self._period(now)
                is_old = now // period > (saved + period / 2) // period
                if self._finder.has_begun and (is_old or self._handover.requested() > saved):
                    self._due = self._due or now
                if self._due and now - self._due > _PATIENCE_SECONDS:
                    self._hand_over()

    def _period(self, now: float) -> float:
        grown = 2 ** math.floor(math.log2(max(now - self._agent_started, _SHORTEST_PERIOD)))
        return float(min(grown, _LONGEST_PERIOD, self._save_every or math.inf))

    def _after_step(self) -> None:
        """Between two steps, a handover stays out of their times."""
        if not self._finder.is_running:  # the last step of --steps has ended
            self.finish()
        elif self._due:
            self._hand_over()

    def _hand_over(self) -> None:
        self._due = None
        with self._reporting_errors():
            self._finder.so_far(functools.partial(self._write, time.time(), False))

    @never_compiled
    def finish(self) -> None:
        if self._is_final:
            return
        with self._reporting_errors():
            if (error := getattr(sys, "last_value", None)) is not None:
                try:
                    raise error
                except BaseException:
                    self._finder.note_error()
            self._write(time.time(), True, self._finder.finish())

    def _write(self, taken: float, is_final: bool, profile: ProfileData) -> None:
        with self._lock:
            if not self._is_final and self._finder.has_begun:
                self._handover.write_profile(os.getpid(), dumps(profile))
                self._saved = taken
            self._is_final |= is_final
            self._write_status()

    def _write_status(self) -> None:
        with self._lock:
            local = os.environ.get("LOCAL_WORLD_SIZE", "")
            status = Status(
                *(os.getpid(), self._process_started, time.time(), self._saved, self._is_final),
                rank=self._finder.context.probe(Ranks).rank(),
                local_size=int(local) if local.isdecimal() else None,
                hang_after=self._watch.limit(),
                stuck=self._watch.stuck,
            )
            self._handover.write_status(status)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # the launcher has ended
        except Exception as error:
            tell(f"the profile could not be handed over: {error!r}")
