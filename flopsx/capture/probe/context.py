"""The state that the probes of one session share."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.modules.tree import Tree
from flopsx.capture.native import native
from flopsx.capture.steps.clock import StepClock
from flopsx.capture.steps.excluded import UNNAMED, ExcludedPeriods
from flopsx.capture.steps.whole_run import WholeRun
from flopsx.options import Options

# Two ops share a device event unless the host took this long between them.
PAUSE_SECONDS = 100e-6
# Device timings that one thread may have pending on one stream. Later ones are dropped.
PENDING_PER_STREAM = 16384

_Result = TypeVar("_Result")


class Context:
    """Holds the recording, its modules and its clocks, and switches observation on and off."""

    def __init__(self, options: Options, limit: int | None) -> None:
        """`limit` is the largest number of steps to observe."""
        self.options = options
        kernel_records = options.uses_kernel_records
        self.recording = native.Recording(
            options.counts_ops, kernel_records, PAUSE_SECONDS, PENDING_PER_STREAM
        )
        log = native.StepLog(self.recording, options.skip, not kernel_records)
        # Allocations are followed in every step anyway, and an unobserved step could hide the peak.
        every = 1 if options.memory and options.every == "auto" else options.every
        self.clock = StepClock(self.recording, log, options.skip, every, limit)
        self.sites = Sites(self._on_site)
        self.excluded = ExcludedPeriods(self.recording, self.sites, self.clock, self._on_observing)
        self.run = WholeRun(self.clock, self.excluded)
        self.model: Site | None = None
        # Set if the program did more work after its last step. The totals then end here.
        self.last_step_end: native.Snapshot | None = None
        self.is_running = self.is_observing = False
        self.stepping_thread = 0  # the thread whose time the steps measure
        self.probes: dict[type, Any] = {}
        # The bound methods of the probes that handle each of the frequent events.
        self.handlers: dict[str, list[Callable[..., None]]] = {
            event: [] for event in ("on_site", "on_observing", "on_step")
        }
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, where the session is over without having been stopped."""
        return self._process != os.getpid()

    def is_stepping(self) -> bool:
        return self.stepping_thread == threading.get_ident()

    def probe(self, kind: type[_Result]) -> _Result:
        """Return the session's probe of this class, which must have been made already."""
        found: _Result = self.probes[kind]
        return found

    def tree(self) -> Tree:
        return self.sites.locked(lambda: Tree(self.sites.modules.values(), self.model))

    def observe(self, is_observing: bool) -> None:
        native.observe(self.recording, is_observing)
        self.is_observing = is_observing
        self._on_observing()

    def follow_clock(self) -> None:
        """Observe the current step, or not, as the clock says."""
        if self.is_running and self.clock.is_observing != self.is_observing:
            self.observe(self.clock.is_observing)

    def observe_in(self, region: int) -> None:
        """Observe whatever the clock says, but count the work only for this excluded region."""
        self.observe(True)
        self.recording.set_excluded(region, True)

    def stop_observing_in(self, region: int) -> None:
        self.recording.set_excluded(region, False)
        self.follow_clock()

    def observe_skipped_step(self) -> int | None:
        """If the step is skipped, observe it without counting anything, and return the region."""
        if self.is_observing or not self.is_running:
            return None
        self.observe_in(region := self.sites.of_excluded(UNNAMED))
        return region

    def run_unprofiled(self, function: Callable[[], _Result]) -> _Result:
        """Call a function outside any step: the clock is paused, and nothing is observed."""
        in_step = self.clock.is_running and self.is_stepping()
        # `finally` would not do: a Ctrl-C that came inside it would leave the clock paused.
        try:
            if in_step:
                self.clock.pause()
            result = native.call_muted(function)
            if in_step and self.is_running:
                self.clock.resume()
            return result
        except BaseException:
            if in_step and self.is_running:
                self.clock.resume()
            raise

    def copy_table(self) -> native.Snapshot:
        """Take a snapshot of the table within a step, in time that does not count for the step."""
        started = time.perf_counter()
        snapshot = native.Snapshot(self.recording)
        self.clock.drop_seconds(time.perf_counter() - started)
        return snapshot

    def _on_site(self, site: Site, module: nn.Module) -> None:
        for handler in self.handlers["on_site"]:
            handler(site, module)

    def _on_observing(self) -> None:
        for handler in self.handlers["on_observing"]:
            handler()
