"""What every probe has: a start, a stop and its caveats."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flopsx.capture.probe.patches import Patch, Patches
from flopsx.result.caveat import Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_MOVED = Kind(
    "moved interface",
    "This release of torch has no {subject}, so what runs through it is not told apart.",
)


class Probe:
    """It may be started again after a stop, and stopped at any time, however often."""

    def __init__(self, recording: "Recording") -> None:
        self._recording = recording
        self._patches = Patches(self.patches())

    def patches(self) -> list[Patch]:
        return []

    def start(self) -> None:
        self._patches.apply()

    def stop(self) -> None:
        self._patches.undo()

    def caveats(self) -> Iterator[Caveat]:
        return map(_MOVED, sorted(self._patches.missing))
