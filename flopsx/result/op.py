"""The totals of ops."""

from typing import NamedTuple

from flopsx.result.cost import COST_METRICS, Cost
from flopsx.result.metrics import seconds_of
from flopsx.result.tuples import LaterFields, all_fields

Shapes = tuple[tuple[int, ...], ...]


class _Op(NamedTuple):
    name: str
    module: str | None
    phase: str
    dtype: str | None
    device: str
    shapes: Shapes | None
    accuracy: str
    calls: int
    macs: int
    flops: int
    bytes: int
    masked_macs: int
    host_seconds: float | None
    device_seconds: float | None


class Op(LaterFields, _Op):
    """The calls of one op in one module and phase, with one dtype.

    `module` is None outside any module. A contraction has a row for each of its first 16 input
    `shapes` there, and one with None for the rest. `accuracy` is "exact", "upper bound" (the figure
    depends on values in device memory) or "uncounted". `masked_macs` is the part of `macs` that a
    causal mask or a window removes.
    """

    kernel_seconds: float | None = None
    shared_seconds: float | None = None
    predicted_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        """What rates are based on: the time of kernels, or else the stream's or the host's."""
        return seconds_of(self)

    @property
    def cost(self) -> Cost:
        return Cost(**{name: getattr(self, name) for name in _IN_COST})


_IN_COST = [metric.name for metric in COST_METRICS if metric.name in all_fields(Op)]


class _UncountedOp(NamedTuple):
    name: str
    calls: int
    host_seconds: float | None
    device_seconds: float | None


class UncountedOp(LaterFields, _UncountedOp):
    """An op without a formula. Its time leaves out that of the counted ops that it called."""

    kernel_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        return seconds_of(self)


def describe_shapes(shapes: Shapes) -> str:
    """((4, 8), (8, 16)) is "[4×8] [8×16]"."""
    return " ".join(f"[{'×'.join(map(str, shape))}]" for shape in shapes)
