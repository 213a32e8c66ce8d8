"""The data and phrases that the searches for findings share."""

from collections.abc import Iterable, Sequence

from flopsx.analysis.op_groups import grouped, module_of, slowest_first, sum_by_key
from flopsx.analysis.roofline import Roofline
from flopsx.result.metrics import device_seconds_of
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern, describe_seconds, where

_COMPILED = ("inductor::", "kernel::triton_")


class Evidence:
    """A profile, with the totals and indexes that the searches for findings share.

    `wall` and `steps` are summed over the ranks, as a merged profile's times are. `wall` is 0 if
    nothing was timed. `ops` are those that ran on the main device, outside the optimizer. `ops_in`
    has all ops by module, and `waits_in` the waits for other ranks by module and phase.
    """

    def __init__(self, profile: ProfileData, roofline: Roofline, wall: float | None) -> None:
        ranks = len(profile.job.ranks) if profile.job else 1
        self.profile = profile
        self.roofline = roofline
        self.wall = (wall or 0.0) * ranks
        self.steps = max(1, profile.steps) * ranks
        self.on_device = device_seconds_of(profile.total.all_phases) is not None
        # Only kernel records measure how long the device waited for the host.
        whole = profile.total.all_phases
        self.idle = None if whole.busy_seconds is None else whole.device_wait_seconds
        self.marker = "record_function()" if profile.trace else "flopsx.region()"
        self.garbage_seconds = profile.garbage_seconds or 0.0
        self.is_compiled = any(op.name.startswith(_COMPILED) for op in profile.ops)
        self.types: dict[str | None, str] = {node.name: node.type for node in profile.modules}
        self.ops_in = grouped(profile.ops, lambda op: op.module)
        self.ops = [
            op for op in profile.ops if op.phase != "optimizer" and roofline.is_on_device(op)
        ]
        self.waits_in = sum_by_key(
            ((row.module, row.phase), row.wait_seconds or 0.0) for row in profile.collectives
        )

    @property
    def for_data(self) -> float:
        """The time that is lost to data loading. A device with queued work loses nothing."""
        if not ((run := self.profile.run) and run.data):
            return 0.0
        seconds = self.wall * run.data / run.in_steps
        return seconds if self.idle is None else min(seconds, self.idle)

    def share(self, seconds: float) -> float:
        return min(1.0, seconds / self.wall)

    def time(self, seconds: float) -> str:
        """Describes a part of the wall time, as in "43% of the time (12.3 ms a step)"."""
        each = describe_seconds(seconds / self.steps) + " a step" * (self.profile.steps > 1)
        return f"{self.share(seconds):.0%} of the time ({each})"

    def type_of(self, ops: Iterable[Op]) -> str | None:
        """Returns the class of the modules that the ops ran in, or None if there are several."""
        first, *others = {self.types.get(op.module) for op in ops}
        return None if others else first

    def places(self, ops: Sequence[Op]) -> tuple[str | None, str]:
        """Returns the module with most of the ops' time, and a phrase for where they all ran."""
        by_place = slowest_first(ops, lambda op: block_pattern(op.module))
        module = module_of(by_place[0])
        kind, count = self.type_of(ops), len({op.module for op in ops} - {None})
        if len(by_place) == 1:
            return module, where(module) + (f" ({kind})" if kind else "")
        modules = f"{count:,} {f'{kind} ' if kind else ''}module{'s' * (count != 1)}"
        return module, f"spread over {modules}, most of all {where(module)}"
