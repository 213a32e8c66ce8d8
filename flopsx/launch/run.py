"""Starts a profile inside the user's program, and writes it out however the program ends."""

import argparse
import atexit
import contextlib
import os
import sys
import tempfile
import threading
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import wrapt

import flopsx
from flopsx.facade import Profile, public
from flopsx.launch import signals
from flopsx.launch.imports import OwnImports
from flopsx.launch.rewriting import Rewriter
from flopsx.options import Options
from flopsx.reports.formats import files, text
from flopsx.reports.formats.console import show, tell
from flopsx.reports.table.view import View
from flopsx.result.profile import ProfileData

if TYPE_CHECKING:
    from flopsx.capture.steps.sources.finder import StepFinder


class ProfiledRun:
    """Starts a profile within the program, and delivers it however the program ends."""

    def __init__(self, options: argparse.Namespace, view: View) -> None:
        self._options = options
        self._view = view
        self._paths = [os.path.abspath(path) for path in options.output]  # it may change folder
        self._process = os.getpid()
        self._finder: StepFinder | None = None
        self._problem = "the program did not import torch"
        self._stage: Literal["running", "ending", "done"] = "running"
        self._pending_signal: int | None = None
        self._ending = threading.RLock()
        self._imports = OwnImports()
        self._began = time.perf_counter()
        self._rewriter = Rewriter(self._rewrite, options.save_every)
        self._saving = threading.RLock()
        self._complaints: set[str] = set()

    def arm(self) -> None:
        signals.SignalHandler(
            self._on_signal, self._rewriter.ask if self._paths else None
        ).install()
        if self._paths:
            self._rewriter.start()
        self._imports.install()
        # At exit, since the program's threads may still be at work when its main script is done.
        atexit.register(self.end)
        # Programs set variables such as OMP_NUM_THREADS first, so torch must not be imported early.
        wrapt.register_post_import_hook(lambda _: self._start(), "torch")
        _put_torch_first()

    def _start(self) -> None:
        options = self._options
        if os.getpid() != self._process:
            return
        try:
            with self._imports.preferred():
                from flopsx.capture.steps.sources.finder import StepFinder

                # The program may use these, and their imports too must find the libraries.
                for name in flopsx.__all__:
                    getattr(flopsx, name)
                given = {k: v for k, v in vars(options).items() if k in Options.__annotations__}
                given["timeline"] = options.timeline or 3 * any(map(files.is_trace, options.output))
                elapsed = time.perf_counter() - self._began
                finder = StepFinder(
                    Options(**given), options.steps, options.step_on, self._after_step, elapsed
                )
                finder.start()
                self._finder = finder
        except Exception as error:
            self._problem = f"profiling could not start: {error}"
            tell(f"{self._problem}. The program goes on without it.")
        # Handlers run last to first, and this must come before the one that abandons the session.
        atexit.register(self.end)

    def note_error(self) -> None:
        if self._finder is not None and os.getpid() == self._process:
            with self._imports.preferred():
                self._finder.note_error()

    def _after_step(self) -> None:
        if self._finder is None or self._finder.is_running:
            self._rewriter.write_if_due()
            return
        # The last step of --steps has ended. The program may go on for days, and then be killed.
        with self._imports.preferred():
            self._save(self._with_peaks(self._finder.finish(), may_measure=False))

    def _rewrite(self) -> None:
        if self._finder is None or self._stage != "running" or os.getpid() != self._process:
            return
        try:
            with self._imports.preferred():
                self._finder.so_far(self._save_so_far)
        except Exception as error:
            complaint = f"the files could not be written anew: {error}"
            if complaint not in self._complaints:
                self._complaints.add(complaint)
                tell(complaint)

    def _save_so_far(self, data: ProfileData) -> None:
        profile = self._with_peaks(data, may_measure=False)
        with self._saving:
            for path in self._paths_of(profile) if self._stage == "running" else ():
                files.write(profile, path, self._view)

    def _on_signal(self, number: int) -> None:
        self._pending_signal = number
        if self._stage == "done" or os.getpid() != self._process:
            signals.die(number)
        self.end()

    def end(self) -> None:
        if os.getpid() != self._process:
            return
        # If another thread handles a signal, the main thread waits here until it has finished.
        with self._ending:
            if self._stage != "running":
                return
            self._stage = "ending"
            try:
                with self._imports.preferred():
                    self._deliver()
            except Exception as error:
                tell(f"the report could not be made: {error!r}")
            finally:
                self._stage = "done"
                if self._pending_signal is not None:
                    signals.die(self._pending_signal)

    def _deliver(self) -> None:
        if self._finder is None:
            tell(f"there is no profile: {self._problem}")
            return
        with signals.ignoring_interrupts():  # a second Ctrl-C loses nothing
            profile = self._with_peaks(self._finder.finish(), may_measure=False)
            written = self._save(profile)
        if self._options.peaks == "measure" and self._pending_signal is None:
            profile = self._with_peaks(profile, may_measure=True)
            written = self._save(profile)
        if not self._options.quiet and not (profile.rank and profile.rank.number):
            # The program may have closed the stream, or a signal may have come while it printed.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                sys.stdout.flush()
                show(text.render(profile, self._view), sys.__stdout__)
        for path in written:
            tell(f"wrote {path}")

    def _with_peaks(self, data: ProfileData, may_measure: bool) -> Profile:
        peaks, profile = self._options.peaks, public(data)
        return profile if peaks == "measure" and not may_measure else with_peaks(profile, peaks)

    def _paths_of(self, profile: Profile) -> list[str]:
        rank = profile.rank
        return [files.path_of_rank(each, rank.number) if rank else each for each in self._paths]

    def _save(self, profile: Profile) -> list[str]:
        written = []
        for path in self._paths_of(profile):
            try:
                with self._saving:
                    files.write(profile, path, self._view)
                written.append(path)
            except OSError as error:
                handle, spare = tempfile.mkstemp(prefix="flopsx-", suffix=".json")
                os.close(handle)
                profile.save(spare)
                tell(f"could not write {path} ({error.strerror}), so the profile is in {spare}")
        return written


def with_peaks(profile: Profile, peaks: str | None) -> Profile:
    if peaks == "measure":
        tell("measuring this machine's peaks")
    return profile if peaks is None else profile.with_peaks(peaks)


def _put_torch_first() -> None:
    """Import torch before capture. Its import starts the profile, which needs capture whole."""
    look_up = vars(flopsx)["__getattr__"]

    # Earlier than the hook below: by then this thread holds a module's lock, which the start needs
    # if another thread is importing torch.
    def after_torch(name: str) -> Any:
        if name in flopsx.__all__:
            import_module("torch")
        return look_up(name)

    vars(flopsx)["__getattr__"] = after_torch
    wrapt.register_post_import_hook(lambda _: import_module("torch"), "flopsx.capture")
