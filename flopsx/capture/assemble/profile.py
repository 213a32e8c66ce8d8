"""Takes a snapshot of a session, and has the probes make a profile of it."""

from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.device.waiting import wait_for_device
from flopsx.capture.native import native
from flopsx.capture.probe.context import Context
from flopsx.capture.windows.snapshots import TotalsSnapshot, WindowCursor
from flopsx.result.caveat import Kind
from flopsx.result.profile import ProfileData

_MOVED = Kind(
    "moved interface",
    "The installed library has no {subject}, so flopsx cannot attribute the work in it.",
)
_STUCK = Kind(
    "stuck device",
    "The GPU stopped making progress, as in a hung collective. Its unfinished work has no time.",
)


def take_snapshot(context: Context, cursor: WindowCursor, waits: bool) -> TotalsSnapshot:
    """Return the totals since the cursor's last snapshot, or else since the start.

    With `waits`, wait for the device first. That wait counts as step time.
    """
    if context.is_running:
        native.flush()
    waits = waits and not context.is_inherited
    is_stuck = waits and not wait_for_device(context.recording, context.clock.index > 0)
    unread = context.recording.drain() if waits else 0

    def take() -> TotalsSnapshot:
        values: dict[str, Any] = {"dropped_timings": context.recording.dropped_timings() + unread}
        values["stuck"] = [_STUCK()] if is_stuck and unread else []
        for probe in context.probes.values():
            values |= probe.snapshot(cursor, waits and not is_stuck)
        return cursor.advance(TotalsSnapshot(native.Snapshot(context.recording), values))

    return context.run_unprofiled(take)


def assemble(context: Context, totals: TotalsSnapshot, is_window: bool) -> ProfileData:
    def build() -> ProfileData:
        if context.is_running:
            context.sites.refresh()
        draft = Draft(context, totals, is_window)
        draft.caveats += draft.totals["stuck"]
        for probe in context.probes.values():
            probe.contribute(draft)
            draft.caveats += (*probe.problems, *map(_MOVED, sorted(probe.patches.missing)))
        return draft.finish()

    return context.run_unprofiled(lambda: context.sites.locked(build))
