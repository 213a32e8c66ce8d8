"""Gives the time outside ops, reads of values, ops and slow steps their lines of source."""

import os
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.options import Options
from flopsx.result.caveat import Kind
from flopsx.result.cost import PHASES
from flopsx.result.parts.lines import Line, OpLine, summed_lines
from flopsx.result.steps import SlowStep
from flopsx.units import block_pattern

# The code in these folders is nobody's line: torch, flopsx and the standard library.
RUNTIME_FOLDERS = tuple(
    os.path.join(each, "")
    for each in (
        os.path.dirname(torch.__file__),
        os.path.dirname(os.path.dirname(__file__)),
        sysconfig.get_path("stdlib"),
    )
)

_NO_LINES = Kind(
    "no lines", "There are no source lines, since flopsx cannot read this Python's frames here."
)

_Totals = Mapping[tuple[int, int], tuple[float, int, int]]  # by line and scope


class Lines(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sampler: native.Sampler | None = None
        self._in_first_step: _Totals = {}
        if native.can_read_frames():
            self._sampler = native.Sampler(context.recording, *RUNTIME_FOLDERS)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.lines and options.counts_ops

    def start(self) -> None:
        if self._sampler:
            native.watch_value_reads(torch._C.TensorBase, True)
            self._sampler.start()

    def on_observing(self) -> None:
        if self._sampler and self.context.is_stepping():
            self._sampler.follow()

    def on_step(self, index: int, was_observed: bool) -> None:
        if self._sampler:
            self._sampler.follow()
            if index == self.context.clock.skip:
                self._in_first_step = self._sampler.totals(False)

    def stop(self) -> None:
        if self._sampler:
            self._sampler.stop()
            native.watch_value_reads(torch._C.TensorBase, False)

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        has_open_step = self.context.clock.open_step() is not None
        return {"lines": self._sampler.totals(has_open_step)} if self._sampler else {}

    def contribute(self, draft: Draft) -> None:
        if self._sampler is None:
            return draft.caveats.append(_NO_LINES())
        if not draft.rows.timed:
            return
        # A line's id is its index plus one.
        lines = [
            Line(file, line, function, None, 0.0, 0, caller or None, number or None, in_loader)
            for file, line, function, caller, number, in_loader in self._sampler.lines()
        ]
        fields, excesses = draft.fields, self._sampler.excesses()

        def named(step: SlowStep) -> SlowStep:
            number, seconds = excesses.get(step.index, (0, 0.0))
            lost = step.seconds - fields["step_times"].usual_for(step.tokens)
            if not (step.stands_out(step.seconds - lost) and 2 * seconds >= lost):
                return step
            return step if step.cause == "compiling" else step.at(lines[number - 1])

        fields["lines"] = summed_lines(_rows(draft, lines, draft.totals["lines"]))
        fields["op_lines"] = _of_ops(draft, lines, self._sampler)
        fields["slowest_steps"] = tuple(map(named, fields.get("slowest_steps", ())))
        if warm_up := fields.get("warm_up"):
            first = summed_lines(_rows(draft, lines, self._in_first_step))
            timed = tuple(each for each in first if each.seconds)
            fields["warm_up"] = replace(warm_up, step=named(warm_up.step), lines=timed)


def _rows(draft: Draft, lines: list[Line], totals: _Totals) -> Iterator[Line]:
    """Beside a GPU, a read of a CPU tensor stalls nothing."""
    has_device = draft.environment.device_type not in (None, "cpu")
    for (number, scope), (seconds, on_host, on_device) in totals.items():
        place = draft.places.get(scope)
        if place and place.is_in_steps:
            syncs = on_device if has_device else on_host + on_device
            yield lines[number - 1]._replace(
                module=place.branch.module, seconds=seconds, syncs=syncs
            )


def _of_ops(draft: Draft, lines: list[Line], sampler: native.Sampler) -> tuple[OpLine, ...]:
    found = {}
    for _, name, scope, phase, number in sorted(sampler.of_ops()):  # the largest come last
        if number <= len(lines) and (place := draft.places.get(scope)):
            key = name.decode(errors="replace"), block_pattern(place.branch.module), PHASES[phase]
            found[key] = lines[number - 1]
    return tuple(
        OpLine(*key, line.file, line.line, line.caller_file, line.caller_line)
        for key, line in found.items()
    )
