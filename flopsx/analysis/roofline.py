"""The roofline model: the least time that work could take, and what keeps it from that time."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from flopsx.analysis.op_groups import has_ops
from flopsx.hardware.cards import hardware_of
from flopsx.result.cost import PHASES, Cost
from flopsx.result.grouping import sum_by_key
from flopsx.result.metrics import device_seconds_of, is_too_short_for_events
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData

Bound = Literal["compute", "memory", "host"]

# A CPU op or a kernel that is shorter than this takes less time than the overhead of its call.
_SHORT_CALL_SECONDS = 10e-6
# An op that reaches less of its roofline than this is limited by neither compute nor memory.
_LEAST_REACH = 0.1
BOUNDS: tuple[Bound | None, ...] = (None, "compute", "memory", "host")


class Roofline:
    def __init__(self, profile: ProfileData) -> None:
        self.peaks = hardware_of(profile)
        self._profile = profile
        self._environment = profile.environment
        self.peak_flops = dict(self.peaks.flops) if self.peaks else {}
        self._bandwidth = self.peaks.bandwidth if self.peaks else None
        self._nodes = {None: profile.total} | {node.name: node for node in profile.modules}
        self._region_names = {region.name for region in profile.regions}
        self._on_stream = device_seconds_of(profile.total.all_phases) is not None

    def is_on_device(self, op: Op) -> bool:
        """Whether the op ran on the device that the peaks describe, and not on a GPU's host."""
        return self._environment.device_type in (None, op.device) or op.family == "declared"

    def precision(self, op: Op) -> str:
        """Returns the name of the peak, such as "tf32", that applies to the op's MACs."""
        if op.dtype is None and op.macs:
            return self._usual_precision
        if op.dtype == "float32" and op.macs:
            settings = self._environment
            by_cudnn = op.family in ("convolution", "recurrent")
            if settings.tf32_convolution if by_cudnn else settings.tf32_matmul:
                return "tf32"
        dtype = op.dtype or "unknown"
        return next((name for name in ("float8", "float4") if dtype.startswith(name)), dtype)

    @cached_property
    def _usual_precision(self) -> str:
        """The precision to assume for MACs without a dtype: that of most others, or a guess."""
        known = (op for op in self._profile.ops if op.macs and op.dtype and self.is_on_device(op))
        macs = sum_by_key((self.precision(op), op.macs or 0) for op in known)
        likely = ["float32"] if self._environment.device_type == "cpu" else ["bfloat16", "float16"]
        listed = [name for name in likely if name in self.peak_flops]
        return max(macs, key=macs.__getitem__, default=[*listed, *self.peak_flops, *likely][0])

    def product_seconds(self, op: Op) -> float | None:
        """Returns how long the op's MACs take at the peak, or None if that peak is unknown."""
        peak = self.peak_flops.get(self.precision(op))
        return 0.0 if not op.macs else 2 * op.macs / peak if peak else None

    def non_matmul_seconds(self, op: Op, flops: int) -> float:
        """Returns the least time for arithmetic that cannot use the matrix units."""
        peak = self.peak_flops.get("float64" if op.dtype == "float64" else "float32")
        return flops / peak if peak else 0.0

    def least_seconds(self, op: Op) -> float | None:
        limits = self._limits(op)
        return max(limits) if limits else None

    def attainable_seconds(self, op: Op) -> float | None:
        """Like `least_seconds()`, at the share of the peak that the card's best kernels reach."""
        if not (self.peaks and (limits := self._limits(op))):
            return None
        is_attention = op.family == "attention"
        share = self.peaks.attention_share if is_attention else self.peaks.product_share
        return max(limits[0] / (share or 1.0), limits[1])

    def nodes_bound(
        self, nodes: Iterable[Node], phases: Sequence[str] = PHASES, is_own: bool = False
    ) -> Bound | None:
        """Returns the bound that accounts for most of these modules' time."""
        return _largest(self.split(node, phase, is_own) for node in nodes for phase in phases)

    def split(self, node: Node, phase: str, is_own: bool) -> list[float]:
        """Returns a node's seconds for each of BOUNDS, without its children's if `is_own`."""
        name = None if node is self._profile.total else node.name
        if name in self._region_names and self._nodes.get(name) != node:
            return [0.0] * len(BOUNDS)  # ops are not recorded by region
        own, whole = self._splits
        return (own if is_own else whole)[name, phase]

    def ops_bound(self, ops: Iterable[Op]) -> Bound | None:
        return _largest(map(self.op_seconds_by_bound, ops))

    def host_seconds(self, node: Node) -> float:
        """Returns the time in a module's own code that is the host's overhead."""
        if self._on_stream:
            return node.own.all_phases.device_wait_seconds
        return sum(self.split(node, phase, is_own=True)[-1] for phase in PHASES)

    def _limits(self, op: Op) -> tuple[float, float] | None:
        """Returns the op's seconds at the peak of arithmetic, and at the memory bandwidth."""
        products = self.product_seconds(op)
        if products is None or not self._bandwidth:
            return None
        if op.accuracy == "uncounted" or op.bytes is None or not self.is_on_device(op):
            return None
        other = self.non_matmul_seconds(op, max(0, (op.flops or 0) - 2 * (op.macs or 0)))
        return products + other, op.bytes / self._bandwidth

    def op_bound(self, op: Op) -> Bound | None:
        """Returns what limits the op, or None if that is unknown or no peak is near."""
        if is_too_short_for_events(op):
            return "host"
        limits, seconds = self._limits(op), op.seconds
        if seconds and (limits is None or 2 * max(limits) < seconds):
            if device_seconds_of(op) is not None:
                # A kernel's own time has no waiting in it, so a long one is not the host's doing.
                has_own_time = op.kernel_seconds is not None or op.launch_seconds is not None
                is_long = has_own_time and seconds > op.calls * _SHORT_CALL_SECONDS
                if not is_long and is_waiting(getattr(self._nodes[op.module].own, op.phase)):
                    return "host"
            elif self._on_stream or seconds < op.calls * _SHORT_CALL_SECONDS:
                return "host"
        if limits is None or not any(limits) or max(limits) < _LEAST_REACH * (seconds or 0.0):
            return None
        return "compute" if limits[0] >= limits[1] else "memory"

    def op_seconds_by_bound(self, op: Op) -> list[float]:
        """Returns an op's seconds for each of BOUNDS. An untimed op gets its roofline time."""
        seconds = self.least_seconds(op) if op.seconds is None else op.seconds
        split = [0.0] * len(BOUNDS)
        split[BOUNDS.index(self.op_bound(op))] = seconds or 0.0
        split[-1] += op.launch_seconds or 0.0
        return split

    @cached_property
    def _splits(self) -> tuple[dict[tuple[str | None, str], list[float]], ...]:
        """The seconds for each bound by module and phase: without children, and with them."""
        own = {(name, phase): [0.0] * len(BOUNDS) for name in self._nodes for phase in PHASES}
        for op in self._profile.ops:
            if device_seconds_of(op) is not None or not self._on_stream:
                own[op.module, op.phase] = _sum(
                    [own[op.module, op.phase], self.op_seconds_by_bound(op)]
                )
        for row in self._profile.collectives:
            # A wait for other ranks is not the host's overhead, and no peak limits it.
            own[row.module, row.phase][0] += row.wait_seconds or 0.0
        counted = has_ops(self._profile)
        whole: dict[tuple[str | None, str], list[float]] = {}
        for name, node in reversed(self._nodes.items()):
            for phase in PHASES:
                split, cost = own[name, phase], getattr(node.own, phase)
                if self._on_stream:
                    split[-1] = max(split[-1], cost.device_wait_seconds)
                elif counted:
                    split[-1] += max(0.0, (cost.host_seconds or 0.0) - sum(split))
                below = [whole[child.name, phase] for child in node.children]
                whole[name, phase] = _sum([split, *below])
        return own, whole


def is_waiting(cost: Cost) -> bool:
    """Whether the device was mostly waiting for the host."""
    return 2 * cost.device_wait_seconds > (device_seconds_of(cost) or 0.0)


def _sum(splits: Iterable[list[float]]) -> list[float]:
    return [sum(column) for column in zip(*splits, strict=True)]


def _largest(splits: Iterable[list[float]]) -> Bound | None:
    sums = _sum(splits)
    return BOUNDS[sums.index(max(sums))] if sums else None
