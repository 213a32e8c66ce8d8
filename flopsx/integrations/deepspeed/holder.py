"""Holds the profiler of an interface that has no `with` block to end it."""

import sys
from typing import Any

from torch import nn

from flopsx.capture.source import StepSource
from flopsx.facade import Profile, public
from flopsx.options import Options


class Holder:
    """Stops its session when it is deleted, so that an interrupted run blocks no later profile."""

    source: StepSource | None = None
    _final: Profile | None = None

    def start(self, model: nn.Module, **options: Any) -> None:
        self.drop()
        try:
            self.source = StepSource(Options(**options))
            self.source.start(model)
        except BaseException:
            self.drop()
            raise

    def stop(self) -> None:
        if self.source is not None:
            self.source.abort()

    def result(self) -> Profile:
        if self.source is None:
            raise RuntimeError("there are no figures before start_profile() or after end_profile()")
        profile = self._final or public(self.source.result())
        self._final = None if self.source.is_running else profile
        return profile

    def drop(self) -> None:
        self.stop()
        self.source = self._final = None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.drop()
