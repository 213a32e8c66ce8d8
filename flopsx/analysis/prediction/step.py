"""Predicts the time of a step from its ops, the host that launches them, and communication."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.analysis.prediction.links import can_overlap, collective_seconds
from flopsx.analysis.prediction.op_times import OpTimeModel, UnknownPeakError
from flopsx.analysis.roofline import Roofline
from flopsx.result.hardware import Hardware
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Collective

# The host's time per op: Python, the dispatcher, the driver, and the views between two ops.
_LAUNCH_SECONDS = 15e-6
# A step has three stretches that run one after the other. This maps each phase to its stretch.
STRETCH_OF = {"forward": 0, "backward": 1, "recompute": 1, "optimizer": 2}
_FASTER, _SLOWER, _SLOWER_HOST = 0.85, 1.25, 2.0


class Estimate(NamedTuple):
    """A predicted time, and its range.

    `low` assumes free launches and hidden communication, and `high` a slow host and no overlap.
    """

    seconds: float
    low: float
    high: float

    def over(self, count: float) -> "Estimate":
        return Estimate(*(each / count for each in self))


@dataclass(slots=True)
class Stretch:
    """The predicted seconds of the forward pass, the backward pass or the optimizer.

    `waited` is communication that blocks, and `hidden` is communication that can overlap with
    computation, except for its `longest` call.
    """

    has_queue: bool
    device: float = 0.0
    host: float = 0.0
    waited: float = 0.0
    hidden: float = 0.0
    longest: float = 0.0

    @property
    def working(self) -> float:
        return self._together(self.device, self.host)

    @property
    def estimate(self) -> Estimate:
        fast = _FASTER * self._together(self.device, 0.0 if self.has_queue else self.host)
        slow = self._together(_SLOWER * self.device, _SLOWER_HOST * self.host)
        return Estimate(
            max(self.working, self.hidden - self.longest) + self.longest + self.waited,
            max(fast, _FASTER * self.hidden) + _FASTER * self.waited,
            slow + _SLOWER * (self.hidden + self.waited),
        )

    def _together(self, device: float, host: float) -> float:
        return max(device, host) if self.has_queue else device + host


@dataclass(frozen=True)
class Prediction:
    """The prediction for one step on one device.

    Generation also has the times of the `prompt` and of each later `token`. `stretches` cover all
    the profile's steps, and `peak_seconds` is the time of a step at 100% MFU.
    """

    step: Estimate
    peak_seconds: float
    prompt: Estimate | None
    token: Estimate | None
    launch_seconds: float
    stretches: tuple[Stretch, ...] = field(repr=False)
    hardware: Hardware = field(repr=False)
    op_times: OpTimeModel = field(repr=False, compare=False)


def predict(profile: ProfileData, roofline: Roofline) -> tuple[Prediction | None, str | None]:
    """Returns (prediction, None), or (None, a missing peak), or two Nones if none applies."""
    # A trace has ops that cannot be counted, and may lack the sizes of its collectives.
    if roofline.peaks is None or not profile.ops or profile.trace:
        return None, None
    try:
        return _predict(profile, roofline, roofline.peaks), None
    except UnknownPeakError as error:
        return None, str(error)


def _predict(profile: ProfileData, roofline: Roofline, hardware: Hardware) -> Prediction:
    plan = profile.plan
    op_times = OpTimeModel(roofline, hardware, is_meta=profile.environment.device_type == "meta")
    launch = hardware.launch_seconds or _LAUNCH_SECONDS

    def stretches_of(ops: Iterable[Op], rows: Iterable[Collective] = ()) -> list[Stretch]:
        found = [Stretch(hardware.has_queue) for _ in set(STRETCH_OF.values())]
        for op in ops:
            stretch = found[STRETCH_OF[op.phase]]
            stretch.device += op_times.seconds(op)
            stretch.host += op.calls * launch
        for row in rows:
            stretch, seconds = found[STRETCH_OF[row.phase]], collective_seconds(row, hardware)
            if can_overlap(row):
                stretch.hidden += seconds
                stretch.longest = max(stretch.longest, seconds * steps / max(steps, row.calls))
            else:
                stretch.waited += seconds
        return found

    steps = max(1, profile.steps) * (len(profile.job.ranks) if profile.job else 1)
    prompt = token = None
    if plan and plan.new_tokens:
        first, rest = stretches_of(plan.prefill_ops), stretches_of(plan.decode_ops)
        stretches, prompt = first + rest, _sum(first)
        token = _sum(rest).over(plan.new_tokens - 1) if plan.new_tokens > 1 else None
    else:
        stretches = stretches_of(profile.ops, profile.collectives)
    own = (op for op in profile.ops if op.phase in ("forward", "backward"))
    at_peak = sum(op_times.peak_seconds(op) for op in own if roofline.is_on_device(op))
    step = _sum(stretches).over(steps)
    return Prediction(
        step, at_peak / steps, prompt, token, launch, tuple(stretches), hardware, op_times
    )


def _sum(stretches: Sequence[Stretch]) -> Estimate:
    return Estimate(*map(sum, zip(*(each.estimate for each in stretches), strict=True)))
