"""Keeps a recording's timeline, and adds it to a profile."""

import contextlib
import threading
from pathlib import Path

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.places import locate
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.timeline import tracks
from flopsx.capture.timeline.paths import Key, Paths
from flopsx.options import Options
from flopsx.result.caveat import Kind
from flopsx.result.parts.timeline import KeptStep, Timeline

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


class TimelineRecorder(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The clock tells the ring of steps' boundaries, which may lie in the past.
        self._ring = native.Timeline(context.recording, context.options.timeline, SLOWEST_STEPS)
        context.clock.timeline = self._ring

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.timeline > 0

    def contribute(self, draft: Draft) -> None:
        if draft.is_window:
            return  # a timeline is not a sum, so a window has none
        date, raw, rows, has_fewer = self._ring.read(self.context.clock.open_step())
        steps = [tracks.Step(*each) for each in raw]
        scopes, _ = native.Snapshot(self.context.recording).columns()
        keys = {row: Key(*key) for row, key in rows.items()}
        paths = Paths(scopes, locate(scopes, self.context.sites, draft.tree), keys)
        origin, device = tracks.earliest(steps), draft.environment.device_type
        found = (
            *tracks.thread_tracks(steps, paths, _name_of_thread, origin),
            *tracks.stream_tracks(steps, paths, device or "device", origin),
        )
        timeline = Timeline(
            rank.number if (rank := draft.fields.get("rank")) else None,
            date + origin / 1e9,
            tuple(
                KeptStep(each.number, each.start - origin, each.end - each.start, each.is_slowest)
                for each in steps
            ),
            tuple(paths.labels),
            found,
        )
        draft.fields["timelines"] = (timeline,)
        if cut := [step for step in steps if step.dropped]:
            numbers = ", ".join(str(step.number) for step in cut[:5])
            draft.caveats.append(_LONG_STEP(numbers, sum(step.dropped for step in cut)))
        if has_fewer:
            draft.caveats.append(_FEWER_STEPS())


def _name_of_thread(number: int) -> str:
    """Return Python's name for a thread, or else the system's, as for autograd's workers."""
    for thread in threading.enumerate():
        if thread.native_id == number and not thread.name.startswith("Dummy-"):
            return thread.name
    with contextlib.suppress(OSError):
        name = Path(f"/proc/self/task/{number}/comm").read_text(errors="replace")
        return f"{name.strip()} {number}"
    return f"thread {number}"
