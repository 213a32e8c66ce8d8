"""The rows of a profile's table of ops."""

from typing import NamedTuple

from flopsx.result.cost import COST_METRICS, Cost
from flopsx.result.metrics import seconds_of

Shapes = tuple[tuple[int, ...], ...]
SHAPES_PER_OP = 16  # in one module, phase and dtype; further shapes share a row


class Op(NamedTuple):
    """The calls of one op in one module and phase, with one dtype.

    `module` is None outside any module. An op with MACs has a row for each of its first 16 input
    `shapes`, and a row with None for the rest. `accuracy` is "exact", "upper bound" (the figure
    depends on values in device memory) or "uncounted". `masked_macs` is the part of `macs` that a
    causal mask or a window removes. `family` is the kind of work, such as "attention", as the op's
    cost rule gives it. An op without a rule or formula has None, except that in a trace the name of
    its kernel may tell. The counts are None in a trace without shapes.
    """

    name: str
    module: str | None
    phase: str
    dtype: str | None
    device: str
    shapes: Shapes | None
    accuracy: str
    calls: int
    macs: int | None
    flops: int | None
    bytes: int | None
    masked_macs: int | None = 0
    host_seconds: float | None = None
    device_seconds: float | None = None
    kernel_seconds: float | None = None
    shared_seconds: float | None = None
    predicted_seconds: float | None = None
    family: str | None = None
    launch_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        """The time that rates are based on: kernel time, or else stream time or host time."""
        return seconds_of(self)

    @property
    def cost(self) -> Cost:
        return Cost(**{name: getattr(self, name) for name in _IN_COST})


_IN_COST = [metric.name for metric in COST_METRICS if metric.name in Op._fields]


class UncountedOp(NamedTuple):
    """An op without a formula. Its time leaves out that of the counted ops that it called."""

    name: str
    calls: int
    host_seconds: float | None
    device_seconds: float | None
    kernel_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        return seconds_of(self)
