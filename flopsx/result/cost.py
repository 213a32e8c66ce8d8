"""The cost of some work, and the phases that work falls into."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter

from flopsx.result.metrics import METRICS, add_up, rate_of, seconds_of

PHASES = ("forward", "backward", "recompute", "optimizer")


@dataclass(frozen=True, slots=True)
class Cost:
    """The counts and times of some work. Counts are exact, and None under `detail="module"`.

    `host_seconds` is None on the meta device. `device_seconds` is stream time: how long events show
    the stream to have worked. It is None where no event timed anything. `device_wait_seconds` is
    how long the device was waiting for the host, during ops or between them. `launch_seconds` is
    the wait during ops, in which their kernels may have run too, unseen by events.
    `kernel_seconds` is how long the kernels, copies and fills ran, and None without kernel records.
    `busy_seconds` is the same with overlapping kernels counted once. `shared_seconds` is the part
    of `seconds` that is estimated from fused ops that span modules, and None where there are none.
    `predicted_seconds` is None unless a profile from the meta device has been given peaks.
    """

    macs: int | None = 0
    flops: int | None = 0
    bytes: int | None = 0
    host_seconds: float | None = 0.0
    device_seconds: float | None = None
    device_wait_seconds: float = 0.0
    kernel_seconds: float | None = None
    busy_seconds: float | None = None
    shared_seconds: float | None = None
    predicted_seconds: float | None = None
    launch_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        """The time that rates are based on: kernel time, or else stream time or host time."""
        return seconds_of(self)

    @property
    def flops_per_second(self) -> float | None:
        """None also if the kernels were too short for events to time."""
        return rate_of(self.flops, self)

    def __add__(self, other: "Cost") -> "Cost":
        return total_cost((self, other))


COST_METRICS = tuple(METRICS[each.name] for each in fields(Cost))
_values_of = attrgetter(*(metric.name for metric in COST_METRICS))


def total_cost(costs: Iterable[Cost]) -> Cost:
    """The sum of one cost or more."""
    return Cost(*map(add_up, zip(*map(_values_of, costs), strict=True)))


@dataclass(frozen=True, slots=True)
class PhaseCosts:
    forward: Cost
    backward: Cost
    recompute: Cost
    optimizer: Cost

    @property
    def all_phases(self) -> Cost:
        return total_cost(by_phase(self))


by_phase = attrgetter(*PHASES)
