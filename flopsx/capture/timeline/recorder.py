"""Keeps a recording's timeline, and adds it to a profile."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from flopsx.capture.assemble.places import locate
from flopsx.capture.modules.sites import Sites
from flopsx.capture.modules.tree import Tree
from flopsx.capture.native import native
from flopsx.capture.timeline import tracks
from flopsx.capture.timeline.paths import Key, Paths
from flopsx.facade import Profile
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.timeline import KeptStep, Timeline

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

SLOWEST_STEPS = 5

_LONG_STEP = Kind(
    "long step in timeline",
    "The timeline lacks the end of step {subject}, {count:,} events in all, since a step has room "
    "for 262,144. Call step() more often. Totals are not affected.",
)
_FEWER_STEPS = Kind(
    "fewer steps in timeline",
    "The timeline has fewer of the last steps than were asked for, since it has room for 96 MiB.",
)


class Recorder:
    """It must be made before the recording first runs. The clock of steps drives its `ring`."""

    def __init__(self, recording: "Recording", last: int) -> None:
        self._recording = recording
        self.ring = native.Timeline(recording, last, SLOWEST_STEPS)

    def added_to(
        self, profile: Profile, sites: Sites, tree: Tree, open_step: tuple[int, float] | None
    ) -> Profile:
        """`open_step` has the index and the seconds of the open step, if that counts as one."""
        date, raw, rows, has_fewer = self.ring.read(open_step)
        steps = [tracks.Step(*each) for each in raw]
        scopes, _ = self._recording.snapshot()
        keys = {row: Key(*key) for row, key in rows.items()}
        paths = Paths(scopes, locate(scopes, sites, tree), keys)
        origin, device = tracks.earliest(steps), profile.environment.device_type
        found = (
            *tracks.thread_tracks(steps, paths, _name_of_thread, origin),
            *tracks.stream_tracks(steps, paths, device or "device", origin),
        )
        timeline = Timeline(
            profile.rank.number if profile.rank else None,
            date + origin / 1e9,
            tuple(
                KeptStep(each.number, each.start - origin, each.end - each.start, each.is_slowest)
                for each in steps
            ),
            tuple(paths.labels),
            found,
        )
        caveats = (*profile.caveats, *_caveats(steps, has_fewer))
        return replace(profile, timelines=(timeline,), caveats=caveats)


def _caveats(steps: list[tracks.Step], has_fewer: bool) -> Iterator[Caveat]:
    if cut := [step for step in steps if step.dropped]:
        yield _LONG_STEP(
            ", ".join(str(step.number) for step in cut[:5]), sum(s.dropped for s in cut)
        )
    if has_fewer:
        yield _FEWER_STEPS()


def _name_of_thread(number: int) -> str:
    """Python's name for it, or else the system's, as for autograd's workers."""
    for thread in threading.enumerate():
        if thread.native_id == number and not thread.name.startswith("Dummy-"):
            return thread.name
    with contextlib.suppress(OSError):
        name = Path(f"/proc/self/task/{number}/comm").read_text(errors="replace")
        return f"{name.strip()} {number}"
    return f"thread {number}"
