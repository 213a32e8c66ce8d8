"""One recording, and all that is hooked into torch while it runs."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from torch import nn

from flopsx.capture.assemble.caveats import device_fault
from flopsx.capture.assemble.profile import assemble
from flopsx.capture.compile.compiled_graphs import CompiledGraphs
from flopsx.capture.compile.compiler import Compiler
from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.device.graph_replays import GraphReplays
from flopsx.capture.device.kernel_records import KernelRecords
from flopsx.capture.device.stream_waits import StreamWaits
from flopsx.capture.distributed.fsdp import Fsdp
from flopsx.capture.distributed.rank import Ranks
from flopsx.capture.distributed.waits import Waits
from flopsx.capture.formulas import adopt_torch_formulas, tap_new_ops
from flopsx.capture.memory.allocations import Allocations
from flopsx.capture.modules.checkpoints import Checkpoints
from flopsx.capture.modules.child_weights import declare_weights
from flopsx.capture.modules.gradients import Gradients
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.ranges import Ranges
from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.modules.tree import Tree
from flopsx.capture.native import native
from flopsx.capture.options import Options
from flopsx.capture.probe.base import Probe
from flopsx.capture.steps.clock import StepClock
from flopsx.capture.steps.excluded import UNNAMED, ExcludedPeriods
from flopsx.capture.steps.sources.garbage import GcProbe
from flopsx.capture.steps.sources.generation import Generating
from flopsx.capture.steps.sources.loading import Loading
from flopsx.capture.steps.sources.model_calls import CalledAfterOptimizer
from flopsx.capture.steps.whole_run import WholeRun
from flopsx.capture.timeline.recorder import Recorder
from flopsx.capture.warning import Problems
from flopsx.capture.windows.deferred import deferred
from flopsx.capture.windows.live import live_figures, peak_bytes
from flopsx.capture.windows.snapshots import Span, StepTotals, TotalsSnapshot, WindowCursor, on_grid
from flopsx.facade import Profile
from flopsx.result.caveat import Caveat, Kind

# Two ops share a device event unless the host took this long between them.
PAUSE_SECONDS = 100e-6
# Device timings that one thread may have pending on one stream. Later ones are dropped.
PENDING_PER_STREAM = 16384
# What a hook costs the program, against the part of it that can be timed. The rest is the way into
# it through the dispatcher, and the program's own cache misses after it. `python -m benchmarks`
# prints how close this comes.
_COST_OF_A_HOOK = 2.5

_Result = TypeVar("_Result")

_LATE_OPS = Kind(
    "late ops",
    "Some ops, such as {subject}, were defined after the last step or module call began. If any of "
    "them ran, only the ops inside it are counted.",
)

running: "Session | None" = None
_lock = threading.Lock()


class Session:
    def __init__(self, options: Options, limit: int | None = None) -> None:
        """After `limit` observed steps, no more are."""
        self.options = options
        kernel_records, memory = options.uses_kernel_records, options.memory
        recording = native.Recording(
            options.counts_ops, kernel_records, PAUSE_SECONDS, PENDING_PER_STREAM
        )
        self.recording = recording
        self._log = native.StepLog(recording, options.skip, not kernel_records)
        self.clock = clock = StepClock(self._log, options.skip, options.every, limit)
        self._timeline = Recorder(recording, options.timeline) if options.timeline else None
        clock.timeline = self._timeline.ring if self._timeline else None
        self._gradients = Gradients(recording, options.unused_parameters)
        self.sites = Sites(self._watch)
        self._memory = Allocations(recording, self.sites) if memory else None
        self.excluded = ExcludedPeriods(recording, self.sites, clock)
        self.calls = ModuleCalls(recording, self.sites)
        self._ranks = Ranks(recording)
        self.run = WholeRun(clock, self.excluded)
        self.generating = Generating(recording, self.sites, self.calls, clock)
        self.windows, self.live_windows = WindowCursor(0), WindowCursor(1)
        self._compiler = compiler = Compiler(recording, self.run.add_compiling)
        self._probes: list[Probe] = [
            CompiledGraphs(recording, self.sites, compiler),
            compiler,
            GraphReplays(recording, self, follows_nodes=kernel_records),
            *([KernelRecords(recording)] if kernel_records else []),
            *(kind(recording) for kind in (Checkpoints, Waits, StreamWaits, Fsdp)),
            Ranges(recording, self.sites),
            Loading(recording, self._on_loading, self.run.now),
            GcProbe(recording, self._log),
            self.generating,
            self._ranks,
            self.calls,
        ]
        if self._memory:
            self._probes.append(self._memory)
            self.excluded.on_change = self._count_memory
        self._armed = self._is_in_skipped_step = False
        self._model: Site | None = None
        self._process = os.getpid()
        self._thread = 0  # the one whose time the steps are
        self._problems = Problems()
        self._latest: Profile | None = None
        # Without step(), this is the last chance to speak of unused parameters before DDP does.
        self._before_ddp = CalledAfterOptimizer(recording, self._end_gradient_step)

    @property
    def is_running(self) -> bool:
        return running is self

    @property
    def is_inherited(self) -> bool:
        """True in a forked child, where the session is over without having been stopped."""
        return self._process != os.getpid()

    def attach(self, model: nn.Module | None) -> None:
        """If it fails, `release()` undoes what it did."""
        native.call_locked(_lock, self._claim)
        self.run.start()
        if model is not None:
            self._model = self.sites.of_module(model)
        self.generating.awaits_classes = self._model is None
        tap_new_ops()
        for probe in self._probes:
            probe.start()
        if self._gradients.policy in ("warn", "raise") and self.clock.index == 0:
            self.calls.watch(self._before_ddp)
        self._thread = threading.get_ident()
        self._arm(self.clock.is_observing)
        self._expect_device()
        self.clock.resume()

    def _expect_device(self) -> None:
        """Until an op has been observed, the log cannot know on which device steps run."""
        if self.clock.index <= self.clock.skip and (device_type := accelerator_type()):
            self._log.expect_device(device_type)

    def is_stepping(self) -> bool:
        return self._thread == threading.get_ident()

    def _on_loading(self, seconds: float) -> None:
        if self.is_stepping():  # a thread that fetches ahead holds nothing up
            self.run.add_loading(seconds)

    def _watch(self, site: Site, module: nn.Module) -> None:
        self._gradients.watch(site, module)
        declare_weights(self.recording, site, module)
        if self._memory:
            self._memory.meet(site)

    def _claim(self) -> None:
        global running
        require_idle()
        running = self

    def detach(self) -> None:
        if not self.is_running:
            return
        self.clock.pause()
        self._gradients.pause()
        self.note_error(sys.exc_info()[1])
        self.release()
        self.sites.refresh()
        if native.has_untapped_ops() and (late := sorted(set(native.install_taps()))):
            self._problems.add(_LATE_OPS(late[-1], len(late)))
        self._check_device()

    def note_error(self, error: BaseException | None) -> None:
        """An out-of-memory error says where it was raised, even in a step that is not observed."""
        if self._memory and self.is_running:
            self._memory.catch_up(error)

    def release(self) -> None:
        """Takes every hook out. If it is interrupted, calling it again does the rest."""
        global running
        if self.is_running:
            self.excluded.end_all()
            self.clock.pause()
            native.observe(None, False)
            self._armed = False
            for probe in reversed(self._probes):
                probe.stop()
            self.run.stop()
            running = None

    def end_step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """What every trigger calls at a boundary."""
        was_observed = self.clock.is_observing
        if self._memory and was_observed:
            self._memory.end_step(self.clock.index)
        if not was_observed:
            self._expect_device()
        self.clock.tick(samples, tokens)
        self._thread = threading.get_ident()
        if self.clock.index == 1:
            self.calls.unwatch(self._before_ddp)
        if self.recording.end_step():  # new ops, or a device fault
            tap_new_ops()
            self._check_device()
        self.follow_clock()
        if was_observed:
            self._end_gradient_step()

    def count_call(self) -> None:
        """For work that makes a step as a module's call does, such as a graph's replay."""
        self.clock.count_call()

    def observe_anyway(self) -> bool:
        """Until follow_clock(), observes a skipped step but counts nothing. True if it is one."""
        if self._armed or not self.is_running:
            return False
        self._arm(True)
        self._is_in_skipped_step = True
        self.recording.set_excluded(self.sites.of_excluded(UNNAMED), True)
        return True

    def follow_clock(self) -> None:
        if self._is_in_skipped_step:
            self._is_in_skipped_step = False
            self.recording.set_excluded(self.sites.of_excluded(UNNAMED), False)
        if not self.is_running:
            return
        if self.clock.is_observing:
            self._ranks.look_now_and_then()
            adopt_torch_formulas()
        if self.clock.is_observing != self._armed:
            self._arm(self.clock.is_observing)

    def begin_trial(self) -> int:
        """Observes work of which it is not yet known whether it is part of an observed step."""
        trial = self.sites.new_trial()
        self._arm(True)
        self.recording.set_excluded(trial, True)
        return trial

    def end_trial(self, trial: int) -> None:
        self.recording.set_excluded(trial, False)
        self.sites.regions[trial].counts = self.clock.is_observing
        self.follow_clock()

    def _arm(self, armed: bool) -> None:
        native.observe(self.recording, armed)
        self._armed = armed
        self._count_memory()

    def _count_memory(self) -> None:
        if self._memory:
            self._memory.count(self._armed, bool(self.excluded.open))

    def _end_gradient_step(self) -> None:
        if unused := self._gradients.end_step():
            self._gradients.announce(unused, self._tree())

    def check_open_step(self) -> None:
        """Warns of unused parameters, or raises, as the policy says."""
        if unused := self._gradients.open_step_to_announce():
            self._gradients.announce(unused, self._tree())

    def _tree(self) -> Tree:
        return self.sites.locked(lambda: Tree(self.sites.modules.values(), self._model))

    def run_unprofiled(self, function: Callable[[], _Result]) -> _Result:
        """Runs it as no part of a step: the clock stands still, and nothing in it is observed."""
        in_step = self.clock.is_running and self.is_stepping()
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

    def build_profile(self, *, waits: bool = True) -> Profile:
        """Unless it `waits`, work that the device has not finished has no time yet."""
        unread = self._settle(waits)

        def build() -> Profile:
            span = Span(None, self._moment(None, unread, waits))
            # Freeing one takes time too, so that is left to the next call.
            self._latest = self.sites.locked(lambda: self._assemble(span, is_window=False))
            return self._latest

        return self.run_unprofiled(build)

    def window(self, cursor: WindowCursor, *, waits: bool = True) -> Profile:
        """What has happened since the cursor's last window."""
        unread = self._settle(waits)

        def take() -> Profile:
            span = Span(cursor.last, self._moment(cursor, unread, waits))
            cursor.last, totals = span.end, span.totals()

            def build() -> Profile:
                return self.sites.locked(lambda: self._assemble(span, is_window=True))

            known = {"steps": totals.steps, "samples": totals.samples, "tokens": totals.tokens}
            return deferred(lambda: self.run_unprofiled(build), **known)

        return self.run_unprofiled(take)

    def live_figures(
        self, cursor: WindowCursor, judge: Callable[[Profile], Profile] = lambda window: window
    ) -> dict[str, float]:
        window = self.window(cursor, waits=False)
        peak = peak_bytes(self._memory.followed(False).summary) if self._memory else None
        return self.run_unprofiled(lambda: live_figures(judge(window), peak))

    def _settle(self, waits: bool) -> int:
        """Waiting for the device is the steps' time. Returns how many timings it could not read."""
        if self.is_running:
            native.flush()
        return self.recording.wait_for_device() if waits and not self.is_inherited else 0

    def _moment(self, cursor: WindowCursor | None, unread: int, waits: bool) -> TotalsSnapshot:
        clock, recording, token_logs = self.clock, self.recording, self.generating.logs
        for log in (self._log, *token_logs) if waits else ():
            log.wait_for_device()
        open_step = clock.open_step_facts()
        if cursor is not None:
            # A step that is still to end belongs to a later window.
            open_step = None if self.is_running or cursor.has_open_step else open_step
            cursor.has_open_step = not self.is_running
        number = None if cursor is None else cursor.number
        readings = (
            self._log.read(number, open_step),
            [each.read(number, None) for each in token_logs],
        )
        steps, seconds = clock.totals()
        totals = StepTotals(
            steps,
            on_grid(seconds),
            *clock.work(),
            *(clock.batches.padding(waits) if clock.batches else (0, 0)),
            self._log.garbage_seconds(clock.is_observing),
            on_grid(recording.own_seconds() * _COST_OF_A_HOOK),
            recording.dropped_timings() + unread,
        )
        return TotalsSnapshot(native.Snapshot(recording), totals, self.run.times(), *readings)

    def _assemble(self, span: Span, is_window: bool) -> Profile:
        """A peak and a timeline are no sums, so a window has neither."""
        if self.is_running:
            self.sites.refresh()
        if not is_window:
            self.note_error(sys.exc_info()[1])
        self._check_device()
        excluded_counts = not self.excluded.open and not self.excluded.seconds
        followed = (
            self._memory.followed(excluded_counts) if self._memory and not is_window else None
        )
        tree = self._tree()
        profile = assemble(
            span,
            self.recording,
            self.sites,
            tree,
            self.clock,
            self._gradients,
            counted=self.options.counts_ops,
            rank=self._ranks.rank(),
            caveats=self._caveats(),
            followed=followed,
        )
        profile = replace(profile, recompile_seconds=self._compiler.recompile_seconds)
        if self._timeline and not is_window:
            return self._timeline.added_to(profile, self.sites, tree, self.clock.open_step())
        return profile

    def _caveats(self) -> Iterator[Caveat]:
        for probe in self._probes:
            yield from probe.caveats()
        yield from self._problems

    def _check_device(self) -> None:
        if fault := device_fault(self.recording):
            self._problems.warn_once(fault)


def require_idle() -> None:
    if running is not None:
        raise RuntimeError(
            "another flopsx profile is already running, and there can be only one in a process. "
            "Stop it first, or use flopsx.region() to measure a part of it."
        )


def _abandon() -> None:
    """Unhooks the running session, so that nothing is observed in a child or during exit."""
    global _lock
    _lock = threading.Lock()
    if running is not None:
        running.sites.lock = threading.RLock()
        running.release()


class _AtTheVeryEnd:
    """Python lets go of an exit handler's arguments once all the handlers have run.

    So the program's own handlers may still use a profile, whenever they were registered.
    """

    def __del__(self) -> None:
        _abandon()


os.register_at_fork(after_in_child=_abandon)
atexit.register(id, _AtTheVeryEnd())
