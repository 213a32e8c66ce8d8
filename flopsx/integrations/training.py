"""What the callbacks for trainers share."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import nn

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.memory.allocations import is_out_of_memory
from flopsx.capture.options import LOG_EVERY, Logger, Options, Timing, check_count
from flopsx.capture.probe.patches import Method, Patch, Patches
from flopsx.capture.profiler import Profiler, abort, session_of
from flopsx.capture.steps.batches import Batches
from flopsx.capture.steps.excluded import UNNAMED, Evaluations
from flopsx.capture.steps.sources.excluded_calls import SAVERS, ExcludedCalls, Place
from flopsx.capture.warning import warn
from flopsx.capture.windows.live import LiveLog
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.facade import Profile
from flopsx.hardware.cards import override
from flopsx.reports.formats.files import path_of_rank
from flopsx.storage.files import PathLike

_FILES = ("flopsx.json", "flopsx.html", "flopsx.txt")
_TRACE = "flopsx.trace.json"


class TrainingProfile:
    """Follows one training run after another. On an error it warns and stands down.

    `ranks` are those that are profiled, or None for all.
    """

    def __init__(
        self,
        directory: PathLike | None,
        peaks: str | Mapping[str, float] | None,
        ranks: frozenset[int] | None,
        options: Options,
    ) -> None:
        if peaks is not None and peaks != "measure":
            override(None, peaks)
        self.result: Profile | None = None
        self._options = replace(options, log=None)  # it is called from here, with the peaks
        self._live = None if options.log is None else LiveLog(options.log, options.log_every)
        self._directory = directory
        self._ranks = ranks
        self._given_peaks = peaks
        self._measured: dict[str, Any] = {}
        self._profiler: Profiler | None = None
        self._model: nn.Module | None = None
        self._running = self._has_started = False
        self._patches: list[Patches] = []
        self._evaluations: Evaluations | None = None

    def covers(self, rank: int) -> bool:
        return self._ranks is None or rank in self._ranks

    def begin(
        self,
        model: nn.Module,
        excluded: Mapping[Place, str],
        risks: Iterable[Place] = (),
        default_directory: PathLike = ".",
        patches: Iterable[Patch] = (),
    ) -> None:
        """`excluded` has the trainer's methods whose work is no training, each with its region.

        `risks` are for a trainer that tells no callback of an error: if one of these methods runs
        out of memory, the files are written before the error goes on.
        """
        self._stop()  # if the last run raised, it never ended
        self.result = self._evaluations = None
        self._has_started = False
        self._model, self._profiler = model, Profiler(model, **vars(self._options))
        session = session_of(self._profiler)
        session.clock.batches = Batches(from_trainer=True)
        risky = partial(self._call_risky, default_directory)
        self._patches = [
            ExcludedCalls(session.excluded, {**SAVERS, **excluded}, session.is_stepping),
            Patches([*patches, *(Patch(*each, risky) for each in risks if self._options.memory)]),
        ]
        self.resume()
        self.set_aside()  # until the first step, whose data is loaded meanwhile

    def note_batch(self, batch: object) -> None:
        if self._profiler is not None and self._model is not None and self._running:
            clock = session_of(self._profiler).clock
            parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            if clock.batches:
                clock.batches.add(None, self._model, parts, {}, is_observed=clock.is_observing)

    def resume(self) -> None:
        """Training begins, or goes on."""
        if self._profiler is None:
            return
        with self._guarded():
            if not self._running:
                self._start(self._profiler)
            if self._evaluations is not None:
                self._evaluations.end()
            session_of(self._profiler).excluded.end_all()

    def set_aside(self, name: str = UNNAMED) -> None:
        """What follows is not training, until `take_up()` or `resume()`."""
        if self._profiler is not None and self._running:
            session_of(self._profiler).excluded.begin(name)

    def take_up(self, name: str) -> None:
        if self._profiler is not None and self._running:
            session_of(self._profiler).excluded.end(name)

    @passes_through
    def _call_risky(self, directory: PathLike, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except RuntimeError as error:
            if self._running and is_out_of_memory(error):
                self._write(directory)  # if the trainer recovers, the next step resumes
            raise

    def _start(self, profiler: Profiler) -> None:
        profiler.start()
        self._running = self._has_started = True
        for patches in self._patches:
            patches.apply()
        # For the evaluations that a callback runs itself.
        self._evaluations = self._evaluations or Evaluations(session_of(profiler).excluded)
        session_of(profiler).calls.watch(self._evaluations)

    def _stop(self) -> None:
        for patches in reversed(self._patches):
            patches.undo()
        if self._evaluations is not None:
            self._evaluations.end()
        if self._profiler is not None and self._running:
            self._running = False
            abort(self._profiler)

    def step(self, trainer_step: int) -> None:
        if self._profiler is not None and self._running:
            session = session_of(self._profiler)
            with self._guarded():
                self._profiler.step()
            if self._live and self._live.is_due(trainer_step):
                self._live.send(
                    trainer_step,
                    partial(self._figures, session.live_windows),
                    session.run_unprofiled,
                )

    def metrics(self) -> dict[str, float]:
        """For the trainer's own loggers: of the steps since the last call."""
        return {} if self._profiler is None else self._figures(session_of(self._profiler).windows)

    def _figures(self, cursor: WindowCursor) -> dict[str, float]:
        with self._guarded():
            if self._profiler is not None and self._running:
                self._measure_peaks(self._profiler)
                return session_of(self._profiler).live_figures(cursor, self._with_peaks)
        return {}

    def end(self, default_directory: PathLike) -> None:
        self._write(default_directory)
        self._profiler = self._model = None

    def _write(self, default_directory: PathLike) -> None:
        with self._guarded():
            self._stop()
            if self._profiler is None or not self._has_started:
                return
            self._measure_peaks(self._profiler)
            self.result = profile = self._with_peaks(self._profiler.result())
            directory = self._directory or default_directory
            os.makedirs(directory, exist_ok=True)
            for name in (*_FILES, _TRACE) if profile.timelines else _FILES:
                if profile.rank and self._ranks != frozenset([0]):
                    name = path_of_rank(name, profile.rank.number)
                profile.save(os.path.join(directory, name))

    def _with_peaks(self, profile: Profile) -> Profile:
        if self._given_peaks is None or self._given_peaks == "measure":
            return replace(profile, **self._measured)
        return profile.with_peaks(self._given_peaks)

    def _measure_peaks(self, profiler: Profiler) -> None:
        """Once, and with the profile stopped, since it is no part of a step."""
        session = session_of(profiler)
        if self._given_peaks != "measure" or self._measured or not session.clock.totals()[0]:
            return
        was_running, excluded = self._running, list(session.excluded.open)
        self._stop()
        measured = profiler.result().with_peaks("measure")
        self._measured = {"hardware": measured.hardware}
        if was_running:
            self._start(profiler)
            for name in excluded:
                self.set_aside(name)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Exception):
                self._stop()
            self._profiler = None
            warn(f"training goes on without a profile or its files: {error}")


class ProfilingCallback:
    """The options and the result of a callback, whichever trainer it is for."""

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        skip: int = 1,
        every: int = 1,
        peaks: str | Mapping[str, float] | None = None,
        timing: Timing = "auto",
        memory: bool = False,
        timeline: int = 0,
        log: Logger | None = None,
        log_every: int = LOG_EVERY,
        ranks: Iterable[int] | Literal["all"] = (0,),
    ) -> None:
        options = Options(
            skip=skip,
            every=every,
            timing=timing,
            memory=memory,
            timeline=timeline,
            log=log,
            log_every=log_every,
        )
        self._training = TrainingProfile(directory, peaks, _chosen(ranks), options)

    @property
    def profile(self) -> Profile | None:
        """The result, once training has ended."""
        return self._training.result


def _chosen(ranks: object) -> frozenset[int] | None:
    if isinstance(ranks, str) and ranks == "all":
        return None
    if isinstance(ranks, str) or not isinstance(ranks, Iterable):
        raise TypeError(f'ranks must be "all" or a list of numbers, such as [0, 8], not {ranks!r}')
    return frozenset(check_count("a rank", each, least=0) for each in ranks)
