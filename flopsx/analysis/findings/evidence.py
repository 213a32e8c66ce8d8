"""The data and phrases that the searches for findings share."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

from flopsx.analysis.op_groups import describe_ops, module_of, slowest_first
from flopsx.analysis.roofline import Roofline
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.metrics import device_seconds_of
from flopsx.result.op import Op
from flopsx.result.parts.lines import Line, OpLine, by_line, describe_line
from flopsx.result.profile import ProfileData, rank_count, steps_of_all_ranks
from flopsx.units import block_pattern, describe_seconds, where

COMPILED = ("inductor::", "kernel::triton_")
_LEAST_OF_A_LINE = 0.25


class Evidence:
    """A profile, with the totals and indexes that the searches for findings share.

    `wall` and `steps` are summed over the ranks, as a merged profile's times are. `wall` is 0 if
    nothing was timed, and `steady_wall` leaves out the stalls. `ops` are those that ran on the main
    device, outside the optimizer. `ops_in` has all ops by module, and `waits_in` the waits for
    other ranks by module and phase.
    """

    def __init__(
        self, profile: ProfileData, roofline: Roofline, wall: float | None, stalled: float = 0.0
    ) -> None:
        """`stalled` seconds are in `wall`, but have been taken out of the profile's other times."""
        ranks = rank_count(profile)
        self.profile = profile
        self.roofline = roofline
        self.wall = (wall or 0.0) * ranks
        self.steady_wall = max(0.0, self.wall - stalled * ranks)
        self.steps = steps_of_all_ranks(profile)
        self.on_device = device_seconds_of(profile.total.all_phases) is not None
        # Only kernel records measure how long the device waited for the host.
        whole = profile.total.all_phases
        self.device_idle_seconds = None if whole.busy_seconds is None else whole.device_wait_seconds
        self.a_step = " a step" * (profile.steps > 1)  # follows a figure that is for one step
        self.garbage_seconds = profile.garbage_seconds or 0.0
        self.is_compiled = any(op.name.startswith(COMPILED) for op in profile.ops)
        self.types: dict[str | None, str] = {node.name: node.type for node in profile.modules}
        self.ops_in = grouped(profile.ops, lambda op: op.module)
        self.ops = [
            op for op in profile.ops if op.phase != "optimizer" and roofline.is_on_device(op)
        ]
        self.has_backward = any(op.phase == "backward" for op in profile.ops)
        self._op_lines = {each[:3]: each for each in profile.op_lines}
        self.waits_in = sum_by_key(
            ((row.module, row.phase), row.wait_seconds or 0.0) for row in profile.collectives
        )

    @property
    def data_wait_seconds(self) -> float:
        """The time that is lost to data loading. A device with queued work loses nothing."""
        if not ((run := self.profile.run) and run.data):
            return 0.0
        seconds = self.steady_wall * run.data / run.in_steps
        return (
            seconds if self.device_idle_seconds is None else min(seconds, self.device_idle_seconds)
        )

    def share(self, seconds: float) -> float:
        return min(1.0, seconds / self.wall)

    def describe_time(self, seconds: float) -> str:
        """Describes a part of the wall time, as in "43% of the time (12.3 ms a step)"."""
        each = describe_seconds(seconds / self.steps) + self.a_step
        return f"{self.share(seconds):.0%} of the time ({each})"

    def type_of(self, ops: Iterable[Op]) -> str | None:
        """Returns the class of the modules that the ops ran in, or None if there are several."""
        first, *others = {self.types.get(op.module) for op in ops}
        return None if others else first

    def where(self, module: str | None, with_type: bool = False) -> str:
        """Words a module's place. One whose name begins with a number always gets its class."""
        is_numbered = (block_pattern(module) or "").partition(".")[0] == "*"
        if module is None or not (with_type or is_numbered):
            return where(module)
        kinds = [self.types[module]] if module in self.types else self._types_by_pattern[module]
        if len(set(kinds)) != 1:
            return where(module)
        if module == "*":
            return f"in the {len(kinds):,} {kinds[0]} layers"
        return f"{where(module)} ({kinds[0]})"

    @cached_property
    def _types_by_pattern(self) -> defaultdict[str | None, list[str]]:
        found = defaultdict(list)
        for name, kind in self.types.items():
            found[block_pattern(name)].append(kind)
        return found

    def locate(self, ops: Sequence[Op]) -> tuple[str | None, str]:
        """Returns the module with most of the ops' time, and a phrase for where they all ran."""
        by_place = slowest_first(ops, lambda op: block_pattern(op.module))
        module, at = module_of(by_place[0]), describe_line(self.line_of(by_place[0]))
        kind, count = self.type_of(ops), len({op.module for op in ops} - {None})
        if len(by_place) > 1:
            modules = f"{count:,} {f'{kind} ' if kind else ''}module{'s' * (count != 1)}"
            return module, f"spread over {modules}, most of all {self.where(module)}{at}"
        if module == "*" and kind:
            return module, f"in the {count:,} {kind} layers{at}"
        return module, where(module) + (f" ({kind})" if kind else "") + at

    def describe(self, ops: Sequence[Op]) -> str:
        """Names a group from `like_ops()` by its op, shapes, module, phase and line."""
        return describe_ops(ops, self.where) + describe_line(self.line_of(ops))

    def line_of(self, ops: Sequence[Op]) -> OpLine | None:
        """Returns the slowest op's line. A backward op has that of a like op in forward."""
        if not (ops and self._op_lines):
            return None
        main = max(ops, key=lambda op: op.seconds or 0.0)
        if main.phase != "backward":
            return self.line_of_call(main.name, main.module, main.phase)
        forward = [op for op in self.ops_in[main.module] if op.phase == "forward"]
        named = [op for op in forward if f"{main.name}_".startswith(f"{op.name}_")]
        alike = named or [op for op in forward if op.family == main.family]
        return self.line_of(alike or forward[:1] * (len({op.name for op in forward}) == 1))

    def line_of_call(self, name: str, module: str | None, phase: str) -> OpLine | None:
        return self._op_lines.get((name, block_pattern(module), phase))

    def main_line(
        self, modules: Container[str | None], seconds: float, in_loader: bool = False
    ) -> Line | None:
        """Returns the modules' slowest line, if it explains a good part of these `seconds`."""
        own = (x for x in self.profile.lines or () if x.module in modules)
        lines = by_line(each for each in own if each.in_loader == in_loader)
        return lines[0] if lines and lines[0].seconds >= _LEAST_OF_A_LINE * seconds else None
