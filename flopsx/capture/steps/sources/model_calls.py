"""Triggers that find a boundary at a call from outside any module."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from flopsx.capture.modules.sites import Site

if TYPE_CHECKING:
    from flopsx.capture._native import Recording


class CalledAgain:
    """A watcher that finds a boundary when a model is called for the second time."""

    def __init__(self, on_boundary: Callable[[], None]) -> None:
        self._on_boundary = on_boundary
        self._called: set[Site] = set()

    def __call__(self, site: Site) -> None:
        if site in self._called:
            self._called.clear()
            self._on_boundary()
        self._called.add(site)


class CalledAfterOptimizer:
    """A watcher that finds a boundary at the first forward after an optimizer's step."""

    def __init__(self, recording: "Recording", on_boundary: Callable[[], None]) -> None:
        self._recording = recording
        self._on_boundary = on_boundary
        self._optimizer_steps = 0

    def __call__(self, *_: object) -> None:
        if self._recording.optimizer_steps() != self._optimizer_steps:
            self._optimizer_steps = self._recording.optimizer_steps()
            self._on_boundary()
