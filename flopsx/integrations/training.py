"""The base class of the callbacks for trainers."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import nn

from flopsx.capture.distributed.rank import Ranks
from flopsx.capture.hangs.watch import HangWatch
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.steps.excluded import UNNAMED
from flopsx.capture.steps.sources.excluded_calls import FunctionPath
from flopsx.capture.steps.sources.trainer import TrainerSteps
from flopsx.capture.warning import warn
from flopsx.facade import Profile, public
from flopsx.hardware.cards import override
from flopsx.integrations.job_files import JobFiles
from flopsx.options import Every, Options, check_count, takes_options
from flopsx.result.hardware import Hardware
from flopsx.result.profile import ProfileData
from flopsx.storage.files import PathLike


class ProfilingCallback:
    """Profiles one training run after another. After an error of its own, it warns and stops."""

    @takes_options(without=("unused_parameters",))
    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        skip: int = 1,
        every: Every = "auto",
        lines: bool = True,
        peaks: str | Mapping[str, float] | None = None,
        ranks: Iterable[int] | Literal["all"] | None = None,
        **options: Any,
    ) -> None:
        self._options = Options(skip=skip, every=every, lines=lines, **options)
        self._ranks = None if ranks is None else _chosen(ranks)
        self._is_default = ranks is None  # all ranks are profiled, and the first one reports
        if peaks is not None and peaks != "measure":
            override(None, peaks)  # a mistake in them is reported now, and not after the run
        self._peaks = peaks
        self._measured: Hardware | None = None
        self._directory = directory
        self._files = JobFiles(".")
        self._source: TrainerSteps | None = None
        self._result: Profile | None = None

    @property
    def profile(self) -> Profile | None:
        """The result, once training has ended."""
        return self._result

    def _covers(self, rank: int) -> bool:
        return self._ranks is None or rank in self._ranks

    def _begin(
        self,
        model: nn.Module,
        default_directory: PathLike,
        excluded: Mapping[FunctionPath, str],
        patches: Iterable[Patch] = (),
    ) -> None:
        """`excluded` maps the trainer's methods that are not training to their regions."""
        if self._source is not None:
            self._source.abort()  # the last run raised an error, and so never ended
        self._result = None
        self._source = TrainerSteps(model, self._options, excluded, patches)
        self._source.with_peaks = self._with_peaks
        self._files = JobFiles(self._directory or default_directory)
        HangWatch.of(self._source).on_change = partial(self._on_hang, self._source, self._files)
        self._resume()
        self._exclude()  # until the first step, whose data is loaded meanwhile

    def _resume(self) -> None:
        with self._guarded():
            if self._source is not None:
                self._source.resume()

    def _exclude(self, name: str = UNNAMED) -> None:
        if self._source is not None:
            self._source.exclude(name)

    def _step(self, trainer_step: int) -> None:
        with self._guarded():
            if self._source is not None and self._source.is_running:
                self._source.step()
                if self._options.log is not None and self._may_log(self._source):
                    self._measure_peaks(self._source)
                    self._source.log_if_due(trainer_step)

    def _may_log(self, source: TrainerSteps) -> bool:
        rank = source.context.probe(Ranks).rank() if self._is_default else None
        return not (rank and rank.number)

    def _on_hang(self, source: TrainerSteps, files: JobFiles) -> None:
        """Runs on the watching thread, when this rank has got stuck or has gone on again."""
        with contextlib.suppress(OSError, ValueError):  # the end of training says what is wrong
            files.write_state(self._with_peaks(source.result(waits=False)))

    def _metrics(self) -> dict[str, float]:
        """Return the live figures of the steps since the last call, for the trainer's loggers."""
        with self._guarded():
            if self._source is not None and self._source.is_running:
                self._measure_peaks(self._source)
                return self._source.live_figures()
        return {}

    def _end(self) -> None:
        self._write()
        self._source = None

    @only_callees_compiled
    def _train(self, training_step: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Call the trainer's own training step, all of whose work belongs to the step."""
        source = self._source
        if source is None or source.is_training:  # a subclass's step calls that of its base
            return training_step(*args, **kwargs)
        try:
            source.is_training = True
            self._on_training_step(source, args, kwargs)
            return training_step(*args, **kwargs)
        finally:
            source.is_training = False

    @never_compiled
    def _on_training_step(
        self, source: TrainerSteps, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """A subclass may take the batch from the step's arguments."""

    @never_compiled
    def _write(self) -> None:
        if (source := self._source) is None:
            return
        with self._guarded():
            source.abort()
            self._measure_peaks(source)
            self._result = profile = self._with_peaks(source.result())
            if self._ranks == frozenset([0]) or not profile.rank:
                self._files.write(profile)
            elif self._is_default:
                self._files.write_job(profile, has_failed=sys.exc_info()[1] is not None)
            else:
                self._files.write(profile, profile.rank.number)

    def _with_peaks(self, data: ProfileData) -> Profile:
        if self._peaks is None or self._peaks == "measure":
            return public(replace(data, hardware=self._measured))
        return public(data).with_peaks(self._peaks)

    def _measure_peaks(self, source: TrainerSteps) -> None:
        """Measure them once, after the first observed step has shown the device and the dtypes."""
        if self._peaks == "measure" and self._measured is None and source.has_observed:
            measured = source.run_stopped(lambda: public(source.result()).with_peaks("measure"))
            self._measured = measured.hardware

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Exception):
                if self._source is not None:
                    self._source.abort()
            self._source = None
            warn(f"training goes on without a profile or its files: {error}")


def _chosen(ranks: object) -> frozenset[int] | None:
    if isinstance(ranks, str) and ranks == "all":
        return None
    if isinstance(ranks, str) or not isinstance(ranks, Iterable):
        raise TypeError(f'ranks must be "all" or a list of numbers, such as [0, 8], not {ranks!r}')
    return frozenset(check_count("a rank", each, least=0) for each in ranks)
