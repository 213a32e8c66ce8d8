"""What every search for a cause starts from."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

from flopsx.analysis.op_groups import grouped, module_of, seconds_of
from flopsx.analysis.roofline import Roofline
from flopsx.result.metrics import device_seconds_of
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern, where


class Evidence:
    """`wall` and `steps` are summed over the ranks, as a merged profile's times are.

    `wall` is 0 where nothing was timed.
    """

    def __init__(self, profile: ProfileData, roofline: Roofline, wall: float | None) -> None:
        ranks = len(profile.job.ranks) if profile.job else 1
        self.profile = profile
        self.roofline = roofline
        self.wall = (wall or 0.0) * ranks
        self.steps = max(1, profile.steps) * ranks
        self.on_device = device_seconds_of(profile.total.all_phases) is not None

    @cached_property
    def ops(self) -> list[Op]:
        """Those whose time is the device's, other than the optimizer's."""
        ops = (op for op in self.profile.ops if op.phase != "optimizer")
        return list(filter(self.roofline.is_on_device, ops))

    @cached_property
    def ops_in(self) -> dict[str | None, list[Op]]:
        return grouped(self.profile.ops, lambda op: op.module)

    @cached_property
    def types(self) -> dict[str | None, str]:
        return {node.name: node.type for node in self.profile.modules}

    @cached_property
    def waits_in(self) -> dict[tuple[str | None, str], float]:
        """The seconds of waiting for other ranks, by module and phase."""
        waits: dict[tuple[str | None, str], float] = {}
        for row in self.profile.collectives:
            key = (row.module, row.phase)
            waits[key] = waits.get(key, 0.0) + (row.wait_seconds or 0.0)
        return waits

    @cached_property
    def is_compiled(self) -> bool:
        return any(op.name.startswith("inductor::") for op in self.profile.ops)

    @property
    def garbage_seconds(self) -> float:
        return self.profile.garbage_seconds or 0.0

    def time(self, seconds: float) -> str:
        """Such as "43% of the time (12.3 ms a step)"."""
        share = min(1.0, seconds / self.wall)
        unit = " a step" if self.profile.steps > 1 else ""
        return f"{share:.0%} of the time ({describe_seconds(seconds / self.steps)}{unit})"

    def type_of(self, ops: Iterable[Op]) -> str | None:
        """The class of their modules, if that is one."""
        first, *others = {self.types.get(op.module) for op in ops}
        return None if others else first

    def places(self, ops: Sequence[Op]) -> tuple[str | None, str]:
        """The module with most of their time, and a phrase that says where they all ran."""
        by_place = grouped(ops, lambda op: block_pattern(op.module))
        module = module_of(max(by_place.values(), key=seconds_of))
        kind, count = self.type_of(ops), len({op.module for op in ops} - {None})
        if len(by_place) == 1:
            return module, where(module) + (f" ({kind})" if kind else "")
        modules = f"{count:,} {f'{kind} ' if kind else ''}module{'s' * (count != 1)}"
        return module, f"spread over {modules}, most of all {where(module)}"


def slowest(ops: Iterable[Op], key: Callable[[Op], Hashable]) -> list[Op]:
    """The group with the most time, or an empty one."""
    return max(grouped(ops, key).values(), key=seconds_of, default=[])


def describe_seconds(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:,.{0 if seconds / size >= 100 else 1}f} {unit}"


def percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{share:.1%}"
