"""Recognizes a warm-up step, and finds where its extra time went."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.assemble.rows import Rows
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.steps.figures import explained, slowest_steps, step_times
from flopsx.result.metrics import CLOCKS
from flopsx.result.steps import Excess, WarmUp

# A warm-up step takes twice the median of the later steps, and longer than their slow ones too. It
# also loses more than a scheduler's time slice.
_LEAST_RATIO, _LEAST_RATIO_TO_P90, _LEAST_SECONDS = 2, 1.5, 0.02
_LEAST_LATER_STEPS = 2
_MOST_EXCESSES = 256

_Key = tuple[str | None, str, str | None]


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
        if self._first is None or not times or times.count <= _LEAST_LATER_STEPS:
            return
        if (first := reading.first()) is None:  # a window
            return
        reading = reading.without_first()
        known = [name for name in ("samples", "tokens") if draft.totals[name] is not None]
        later = step_times(reading, known)
        assert later is not None
        least = max(
            _LEAST_RATIO * later.median,
            _LEAST_RATIO_TO_P90 * later.p90,
            later.median + _LEAST_SECONDS,
        )
        if first["seconds"] < least:
            return
        rows = draft.rows_of(self._first.columns()[1])
        # The first step's work, as a multiple of a later step's. It is high for a prompt.
        macs, steps = sum(rows.columns["macs"]), draft.totals["steps"]
        later_macs = sum(draft.rows.columns["macs"]) - macs
        work = macs * (steps - 1) / later_macs if macs and later_macs > 0 else 1.0
        if first["seconds"] < least * work:
            return
        share = work / max(1, steps - 1)  # of the later steps' time, that the first should take

        def excess(in_first: float, in_all: float) -> float:
            return max(0.0, in_first - share * (in_all - in_first)) if steps > 1 else 0.0

        in_all = _times_of(draft.rows)
        excesses = {key: [*map(excess, pair, in_all[key])] for key, pair in _times_of(rows).items()}
        lost = first["seconds"] - max(0.0, first["compiling"]) - work * later.mean
        draft.fields["step_times"] = later
        draft.fields["slowest_steps"] = slowest_steps(reading, later, draft.places)
        draft.fields["warm_up"] = WarmUp(
            explained(first, later.median, draft.places),
            max(0.0, min(lost, draft.totals["wall_seconds"] - steps * later.min)),
            excess(self._data_seconds, draft.fields["run"].data),
            excess(self._garbage_seconds, draft.totals["garbage_seconds"]),
            tuple(_largest(excesses)),
        )


def _times_of(rows: Rows) -> defaultdict[_Key, list[float]]:
    """Return the host's and the device's seconds of each op, and of each module's own work."""
    found: defaultdict[_Key, list[float]] = defaultdict(lambda: [0.0, 0.0])
    columns = (rows.columns[name] for name in ("place", "phase", "name", *CLOCKS))
    for place, phase, name, kernel, stream, host in zip(*columns, strict=True):
        module, device = place.branch.module, kernel or stream or 0.0
        found[module, phase, name][0] += host or 0.0
        found[module, phase, name][1] += device
        if name is not None:  # an account has the host time of its ops, but not the device time
            found[module, phase, None][1] += device
    return found


def _largest(excesses: Mapping[_Key, Any]) -> Iterator[Excess]:
    kept = heapq.nlargest(_MOST_EXCESSES, excesses, key=lambda key: max(excesses[key]))
    # An op's excess is part of its module's, which must then be listed too.
    keys = dict.fromkeys([*kept, *((module, phase, None) for module, phase, _ in kept)])
    yield from (Excess(*key, *excesses[key]) for key in keys if any(excesses.get(key, ())))
    others = [pair for key, pair in excesses.items() if key[2] is None and key not in keys]
    if others:
        yield Excess(None, None, None, *map(sum, zip(*others, strict=True)))
