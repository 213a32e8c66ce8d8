"""Recognizes a warm-up step, and finds where its extra time went."""

from collections import defaultdict

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.rows import Rows
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.steps.figures import explained, slowest_steps, step_times
from flopsx.combine.warm_up import Times, excesses_of, is_warm_up, relative_work
from flopsx.result.metrics import CLOCKS
from flopsx.result.steps import WarmUp


class WarmUps(Probe):
    """Takes a snapshot after the first observed step, to compare that step with the later ones."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: native.Snapshot | None = None
        self._data_seconds = self._garbage_seconds = 0.0

    def on_step(self, index: int, was_observed: bool) -> None:
        context = self.context
        if index == context.clock.skip and was_observed:
            self._first = context.copy_table()
            self._data_seconds = context.run.times().data
            self._garbage_seconds = context.clock.log.garbage_seconds(False)

    def contribute(self, draft: Draft) -> None:
        reading, times = draft.totals["step_log"], draft.fields.get("step_times")
        if self._first is None or not times or times.count < 2:
            return
        if (first := reading.first()) is None:  # a window
            return
        reading = reading.without_first()
        later = step_times(reading, draft.totals)
        assert later is not None
        if not is_warm_up(first["seconds"], later, 1.0):
            return
        rows = draft.rows_of(self._first.columns()[1])
        steps = draft.totals["steps"]
        work = relative_work(sum(rows.columns["macs"]), sum(draft.rows.columns["macs"]), steps - 1)
        if not is_warm_up(first["seconds"], later, work):
            return
        share = work / max(1, steps - 1)  # of the later steps' time, that the first should take

        def excess(in_first: float, in_all: float) -> float:
            return max(0.0, in_first - share * (in_all - in_first)) if steps > 1 else 0.0

        lost = first["seconds"] - max(0.0, first["compiling"]) - work * later.mean
        draft.fields["step_times"] = later
        draft.fields["slowest_steps"] = slowest_steps(reading, later, draft.places)
        draft.fields["warm_up"] = WarmUp(
            explained(first, later.median, draft.places),
            max(0.0, min(lost, draft.totals["wall_seconds"] - steps * later.min)),
            excess(self._data_seconds, draft.fields["run"].data),
            excess(self._garbage_seconds, draft.totals["garbage_seconds"]),
            excesses_of(_times_of(rows), _times_of(draft.rows), share) if steps > 1 else (),
        )


def _times_of(rows: Rows) -> Times:
    """Return the host's and the device's seconds of each op, and of each module's own work."""
    found: Times = defaultdict(lambda: [0.0, 0.0])
    columns = (rows.columns[name] for name in ("place", "phase", "name", *CLOCKS))
    for place, phase, name, kernel, stream, host in zip(*columns, strict=True):
        module, device = place.branch.module, kernel or stream or 0.0
        found[module, phase, name][0] += host or 0.0
        found[module, phase, name][1] += device
        if name is not None:  # an account has the host time of its ops, but not the device time
            found[module, phase, None][1] += device
    return found
