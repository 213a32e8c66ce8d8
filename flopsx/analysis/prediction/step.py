"""Predicts the time of a step from its ops, the host that launches them, and communication."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.analysis.prediction.links import can_overlap, collective_seconds
from flopsx.analysis.prediction.op_times import OpTimeModel, UnknownPeakError
from flopsx.analysis.roofline import Roofline
from flopsx.hardware.traits import card_of
from flopsx.result.grouping import grouped
from flopsx.result.hardware import Hardware
from flopsx.result.op import Op
from flopsx.result.parts.plan import Layout, Plan, Stage
from flopsx.result.profile import ProfileData, steps_of_all_ranks
from flopsx.result.ranks import Collective

# The host's time per op: Python, the dispatcher, the driver, and the views between two ops.
_LAUNCH_SECONDS = 15e-6
_LAUNCHES_TO_A_COLLECTIVE = 16
# Kernels take longer in a model than when one is repeated alone: the card stays at its power limit,
# caches are cold, and strided or broadcast operands rule out vector loads. A step of `_FEW_KERNELS`
# gets half of this.
_IN_A_MODEL, _COPY_IN_A_MODEL, _FEW_KERNELS = 1.25, 1.6, 32
# The part of its own time by which a hidden collective slows the kernels beside it.
_CONTENTION = 0.5
_FASTER, _SLOWER, _SLOWER_HOST = 0.85, 1.35, 2.0
# Forward, backward and the optimizer run one after the other. Recomputation is part of backward.
SEQUENTIAL_PHASES = ("forward", "backward", "optimizer")
PHASE_INDEX = {"forward": 0, "backward": 1, "recompute": 1, "optimizer": 2}


class Estimate(NamedTuple):
    """A predicted time, and its range.

    `low` assumes free launches and hidden communication, and `high` a slow host and no overlap.
    """

    seconds: float
    low: float
    high: float

    def over(self, count: float) -> "Estimate":
        return Estimate(*(each / count for each in self))


class PhaseTimes(NamedTuple):
    """The predicted seconds of the forward pass, the backward pass or the optimizer.

    `waited` is communication that blocks, and `hidden` is communication that can overlap with
    computation, except for its `longest` call.
    """

    device: float = 0.0
    host: float = 0.0
    waited: float = 0.0
    hidden: float = 0.0
    longest: float = 0.0

    def plus(self, other: "PhaseTimes", times: float) -> "PhaseTimes":
        total = PhaseTimes(*(a + b * times for a, b in zip(self, other, strict=True)))
        return total._replace(longest=max(self.longest, other.longest))


class Timed(NamedTuple):
    """A phase's kernel time, that time with the waits for the host, and its whole time."""

    device: float
    working: float
    estimate: Estimate


@dataclass(frozen=True)
class Prediction:
    """The prediction for one step on one device.

    Generation also has the times of the `prompt` and of each later `token`. `phase_times` cover all
    the profile's steps and a pipeline's stages. `peak_seconds` is the time of a step at 100% MFU,
    and `bubble` the share of a step in which a stage waits for the others, on average.
    """

    step: Estimate
    peak_seconds: float
    prompt: Estimate | None
    token: Estimate | None
    bubble: float
    phase_times: tuple[Timed, ...] = field(repr=False)
    model: "StepModel" = field(repr=False, compare=False)


class StepModel:
    """Turns ops and collectives into the time of a step, for one card and one layout."""

    def __init__(
        self, roofline: Roofline, is_meta: bool, plan: Plan | None, kernels: float = math.inf
    ) -> None:
        """`kernels` is how many a step has."""
        assert roofline.peaks is not None
        self.hardware: Hardware = roofline.peaks
        self.layout = (plan and plan.layout) or Layout()
        self.card = card_of(self.hardware)
        is_flash = bool(plan and plan.is_flash)
        self.op_times = OpTimeModel(roofline, self.card, is_meta, self.layout, is_flash)
        self.launch_seconds = self.hardware.launch_seconds or _LAUNCH_SECONDS
        is_listed = self.hardware.has_queue and not self.hardware.curves
        self._load = is_listed * (1 - _FEW_KERNELS / (_FEW_KERNELS + max(0, kernels - 1)))

    def seconds(self, op: Op) -> float:
        slowdown = _COPY_IN_A_MODEL if op.family == "copy" else _IN_A_MODEL
        return self.op_times.seconds(op) * (1 + (slowdown - 1) * self._load)

    def phase_times(
        self, ops: Iterable[Op], rows: Iterable[Collective], steps: int = 1
    ) -> list[PhaseTimes]:
        device, host, waited, hidden, longest = ([0.0] * 3 for _ in PhaseTimes._fields)
        for op in ops:
            at = PHASE_INDEX[op.phase]
            device[at] += self.seconds(op)
            host[at] += op.calls * self.launch_seconds
        for row in rows:
            at, stride = PHASE_INDEX[row.phase], self.layout.stride(row.group)
            seconds = collective_seconds(row, stride, self.hardware, self.card.traits)
            host[at] += row.calls * self.launch_seconds * _LAUNCHES_TO_A_COLLECTIVE
            if can_overlap(row):
                hidden[at] += seconds
                longest[at] = max(longest[at], seconds * steps / max(steps, row.calls))
            else:
                waited[at] += seconds
        return list(map(PhaseTimes, device, host, waited, hidden, longest))

    def timed(self, phase_time: PhaseTimes) -> Timed:
        device, host, waited, hidden, longest = phase_time
        # DDP and ZeRO-1 reduce the gradients in the last micro-batch, the others in each one.
        passes = self.layout.accumulate
        is_once = not self.layout.shards_gradients
        longest *= 1 if is_once else passes

        def together(device: float, host: float) -> float:
            return max(device, host) if self.hardware.has_queue else device + host

        busy = together(device + waited + _CONTENTION * (hidden - longest), host)
        hiding = 1 / passes if is_once else 1.0
        fast = together(device + waited, 0.0 if self.hardware.has_queue else host)
        estimate = Estimate(
            busy + longest + max(0.0, hidden - longest - busy * hiding),
            _FASTER * (fast + max(0.0, hidden - fast * hiding)),
            together(_SLOWER * (device + waited + hidden), _SLOWER_HOST * host),
        )
        return Timed(device, together(device + waited, host) - waited, estimate)

    def step(self, stages: Sequence[Sequence[PhaseTimes]]) -> Estimate:
        """The first micro-batch passes all stages, and the slowest sets the pace for the rest."""
        passes, ends = [], []
        for forward, backward, optimizer in stages:
            whole = _sum(self.timed(each) for each in (forward, backward, optimizer))
            if len(stages) == 1:
                return whole
            alone = (
                PhaseTimes(each.device, each.host, each.waited) for each in (forward, backward)
            )
            passes.append(_sum(map(self.timed, alone)).over(self.layout.accumulate))
            ends.append(
                [a - b * self.layout.accumulate for a, b in zip(whole, passes[-1], strict=True)]
            )
        return Estimate(
            *(
                sum(each) + (self.layout.accumulate - 1) * max(each) + max(end)
                for each, end in zip(
                    zip(*passes, strict=True), zip(*ends, strict=True), strict=True
                )
            )
        )


def predict(profile: ProfileData, roofline: Roofline) -> tuple[Prediction | None, str | None]:
    """Returns (prediction, None), or (None, a missing peak), or two Nones if none applies."""
    # A trace has ops that cannot be counted, and may lack the sizes of its collectives.
    if roofline.peaks is None or not profile.ops or profile.trace:
        return None, None
    try:
        return _predict(profile, roofline), None
    except UnknownPeakError as error:
        return None, str(error)


def _predict(profile: ProfileData, roofline: Roofline) -> Prediction:
    plan = profile.plan
    steps = steps_of_all_ranks(profile)
    kernels = sum(op.calls for op in profile.ops) / steps
    model = StepModel(roofline, profile.environment.device_type == "meta", plan, kernels)
    prompt = token = None
    if plan and plan.new_tokens:
        parts = [
            model.phase_times(plan.prefill_ops, plan.prefill_collectives),
            model.phase_times(plan.decode_ops, plan.decode_collectives),
        ]
        prompt, rest = (model.step([each]) for each in parts)
        token = rest.over(plan.new_tokens - 1) if plan.new_tokens > 1 else None
    elif plan and plan.stages:
        parts = _by_stage(profile, plan.stages, model)
    else:
        parts = [model.phase_times(profile.ops, profile.collectives, steps)]
    timed = tuple(model.timed(each) for part in parts for each in part)
    step, bubble, stages = _sum(timed), 0.0, model.layout.pp
    if stages > 1:
        working, step = step.seconds, model.step(parts)
        bubble = 1 - working / stages / step.seconds
    own = (op for op in profile.ops if op.phase in ("forward", "backward"))
    at_peak = sum(model.op_times.peak_seconds(op) for op in own if roofline.is_on_device(op))
    return Prediction(
        step.over(steps), at_peak / steps / stages, prompt, token, bubble, timed, model
    )


def _by_stage(
    profile: ProfileData, stages: Sequence[Stage], model: StepModel
) -> list[list[PhaseTimes]]:
    """The loss belongs to the last stage, and the stages share the optimizer equally."""
    numbers = {name: number for number, stage in enumerate(stages) for name in stage.modules}

    def stage_of(row: Op | Collective) -> int | None:
        name = row.module
        while name and name not in numbers:
            name = name.rpartition(".")[0]
        return None if name is None else numbers.get(name, len(stages) - 1)

    ops, rows = grouped(profile.ops, stage_of), grouped(profile.collectives, stage_of)
    shared = model.phase_times(ops.get(None, ()), rows.get(None, ()))
    own = (model.phase_times(ops.get(n, ()), rows.get(n, ())) for n in range(len(stages)))
    return [summed([(each, 1), (shared, 1 / len(stages))]) for each in own]


def summed(parts: Iterable[tuple[Sequence[PhaseTimes], float]]) -> list[PhaseTimes]:
    """Adds up pairs of a step's phase times and how many times they run."""
    total = [PhaseTimes() for _ in SEQUENTIAL_PHASES]
    for phase_times, times in parts:
        total = [a.plus(b, times) for a, b in zip(total, phase_times, strict=True)]
    return total


def _sum(phase_times: Iterable[Timed]) -> Estimate:
    return Estimate(*map(sum, zip(*(each.estimate for each in phase_times), strict=True)))
