"""Starts, steps and stops the probes of one recording."""

import atexit
import os
import threading

from torch import nn

from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe, is_sampled_step
from flopsx.capture.probe.context import Context
from flopsx.capture.probes import PROBES
from flopsx.options import Options

running: "Session | None" = None
_lock = threading.Lock()
# Makes a method that calls a second function if the first raises. It is native code, so it also
# catches a Ctrl-C that arrives before the method's first line.
guarded_method = native.guarded_method


class Session:
    """At most one session runs in a process. Starting it again adds to the same totals."""

    def __init__(self, options: Options, limit: int | None = None) -> None:
        """`limit` is the largest number of steps to observe."""
        self.context = Context(options, limit)
        for kind in PROBES:
            if kind.is_wanted(options):
                self.add(kind(self.context))

    def add(self, probe: Probe) -> None:
        self.context.probes[type(probe)] = probe
        for event, handlers in self.context.handlers.items():
            if getattr(type(probe), event) is not getattr(Probe, event):
                handlers.append(getattr(probe, event))

    def start(self, model: nn.Module | None = None) -> None:
        context = self.context
        try:
            native.call_locked(_lock, self._claim)
            context.run.start()
            if model is not None:
                context.model = context.sites.of_module(model)
            for probe in context.probes.values():
                probe.start()
            context.stepping_thread = threading.get_ident()
            context.observe(context.clock.is_observing)
            context.clock.expect_device()
            context.clock.resume()
        except BaseException:
            self.release()
            raise

    def _claim(self) -> None:
        global running
        require_idle()
        running, self.context.is_running = self, True

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """End the current step and start the next."""
        context, clock = self.context, self.context.clock
        index, was_observed = clock.index, clock.is_observing
        clock.tick(samples, tokens)
        context.stepping_thread = threading.get_ident()
        # Calling the probes after every unobserved step would slow a step of 4 ms by 0.2%.
        if was_observed or clock.is_observing or is_sampled_step(index):
            try:
                for handler in context.handlers["on_step"]:
                    handler(index, was_observed)
            finally:
                context.follow_clock()
        if not clock.is_observing:
            clock.note_own_time()

    def abort(self) -> None:
        """Stop without checking the open step for unused parameters. The results are kept."""
        try:
            if running is self:
                self.context.clock.pause()
                for probe in self.context.probes.values():
                    probe.before_stop()
                self.release()
                self.context.sites.refresh()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Remove every hook. If this is interrupted, calling it again does the rest."""
        global running
        context = self.context
        if running is self:
            context.excluded.end_all()
            context.clock.pause()
            native.observe(None, False)
            context.is_running = context.is_observing = False
            for probe in reversed(context.probes.values()):
                probe.stop()
            context.run.stop()
            running = None


def require_idle() -> None:
    if running is not None:
        raise RuntimeError(
            "another flopsx profile is already running, and there can be only one in a process. "
            "Stop it first, or use flopsx.region() to measure a part of it."
        )


def uninstall() -> None:
    """Remove flopsx's taps from the dispatcher. The next profile puts them back.

    Call this only while no other thread runs torch ops, since such a thread could raise.
    """
    if running is not None:
        raise RuntimeError("uninstall() was called while a profile is running: stop it first")
    native.uninstall_taps()


def _abandon() -> None:
    """Release the running session, so that nothing is observed in a child or during exit."""
    global _lock
    _lock = threading.Lock()
    if running is not None:
        running.context.sites.lock = threading.RLock()
        running.release()


class _AfterExitHandlers:
    """Python frees an exit handler's arguments once all the handlers have run.

    So the program's own handlers may still use a profile, whenever they were registered.
    """

    def __del__(self) -> None:
        _abandon()


os.register_at_fork(after_in_child=_abandon)
atexit.register(id, _AfterExitHandlers())
