"""How long the steps took, what held up the slowest, and where the rest of the run went."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flopsx.result.parts.lines import Line, describe_line
from flopsx.units import where

# Bucket n holds the times from BUCKET_RATIO**n nanoseconds on. Its middle is within 1% of each.
BUCKET_RATIO = 1.02

# The causes of a slow step, and their wording in reports.
_CAUSES = {
    "module": "{where}",
    "loading": "waiting for data",
    "garbage collection": "in garbage collection",
    "compiling": "compiling",
    "collective": "in a collective {where}",
    "outside": "outside any module",
}

_NOTABLE_RATIO = 1.1  # steps differ by less than this for no reason worth naming


class Stretch(NamedTuple):
    """The seconds of a number of consecutive `steps`, which begin at the index `first`."""

    first: int
    steps: int
    mean: float
    min: float
    max: float


class StepSize(NamedTuple):
    """The seconds of `steps` with about as many `tokens`, such as a server's decode steps."""

    steps: int
    tokens: float
    mean: float
    max: float
    slowest: int  # the index of the step that took `max`

    @property
    def usual(self) -> float | None:
        """The mean without the slowest step."""
        return (self.mean * self.steps - self.max) / (self.steps - 1) if self.steps > 1 else None


@dataclass(frozen=True, slots=True)
class StepTimes:
    """The seconds of every step after the first `skip`, whether or not it was observed.

    The quantiles are within 1%. `mean`, the standard `deviation` and the rates leave out compile
    time, as `wall_seconds` does. `histogram` has pairs of a bucket and a count. `series` has all
    the steps in order, in at most 256 stretches. `sizes` groups the steps by their tokens, if those
    differ widely.
    """

    count: int
    median: float
    p90: float
    p99: float
    max: float
    min: float
    mean: float
    deviation: float
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    follows_device: bool = False
    histogram: tuple[tuple[int, int], ...] = field(default=(), repr=False)
    series: tuple[Stretch, ...] = field(default=(), repr=False)
    sizes: tuple[StepSize, ...] = field(default=(), repr=False)

    def usual_for(self, tokens: float | None) -> float:
        """The usual time of a step with so many tokens, where steps differ widely in that."""
        if not (tokens and self.sizes):
            return self.median
        size = min(self.sizes, key=lambda each: abs(math.log(each.tokens / tokens)))
        commonest = max(self.sizes, key=lambda each: each.steps)
        # With no other step of this size, scale the median by the number of tokens.
        return size.usual or self.median * max(1.0, tokens / commonest.tokens)


@dataclass(frozen=True, slots=True)
class SlowStep:
    """A slow step, and the `cause` that took the most time, `lost_seconds`, beyond a usual step's.

    `cause` is a key of `_CAUSES`. It is None if nothing stands out, as when a module was slow in a
    step that was not `observed`. `module`, `phase`, `region` and, in a merged profile, `rank` say
    where the time was lost.
    """

    index: int
    seconds: float
    module: str | None = None
    phase: str | None = None
    cause: str | None = None
    lost_seconds: float | None = None
    region: str | None = None
    observed: bool = True
    rank: int | None = None
    tokens: float | None = None
    file: str | None = None
    line: int | None = None
    caller_file: str | None = None
    caller_line: int | None = None

    def stands_out(self, usual_seconds: float) -> bool:
        return self.seconds > _NOTABLE_RATIO * usual_seconds

    def at(self, line: Line) -> "SlowStep":
        """Returns this step with the line that lost its time."""
        caller: dict[str, Any] = {"caller_file": line.caller_file, "caller_line": line.caller_line}
        return replace(self, file=line.file, line=line.line, **caller)


class Excess(NamedTuple):
    """The seconds that an op or collective took in the warm-up step beyond a usual step's.

    With no `op`, they are those of the module's own time, its ops included. With no `phase` either,
    they are the sum of all the small excesses that are not listed.
    """

    module: str | None
    phase: str | None
    op: str | None
    host_seconds: float
    device_seconds: float


@dataclass(frozen=True, slots=True)
class WarmUp:
    """A first `step` that was much slower than the later ones.

    The other fields say how much longer than usual it spent in all, on data, on garbage collection,
    and in each module and op.
    """

    step: SlowStep
    wall_seconds: float
    data_seconds: float = 0.0
    garbage_seconds: float = 0.0
    excesses: tuple[Excess, ...] = field(default=(), repr=False)
    lines: tuple[Line, ...] = field(default=(), repr=False)  # their whole time, not the excess


class RunTimes(NamedTuple):
    """Seconds on the host's clock, which add up to the whole run.

    `training` is the time of all steps, skipped ones included, without their waits for `data`. In
    a run without a backward pass, that is `inference` instead. `idle` is a server's waits.
    """

    training: float
    data: float
    evaluation: float
    saving: float
    compiling: float
    other: float
    inference: float = 0.0
    idle: float = 0.0

    @property
    def seconds(self) -> float:
        return sum(self)

    @property
    def in_steps(self) -> float:
        """The time of the steps, with their waits for data."""
        return self.training + self.inference + self.data

    def as_inference(self) -> "RunTimes":
        return self._replace(training=0.0, inference=self.training)

    def shortened(self, seconds: float) -> "RunTimes":
        """Returns the times with so much less in the steps."""
        less = {name: max(0.0, getattr(self, name) - seconds) for name in ("training", "inference")}
        return self._replace(**less)


@dataclass(frozen=True, slots=True)
class Generation:
    """The calls of `generate()`. A token's time is one forward pass of the whole batch."""

    first_token: StepTimes
    between_tokens: StepTimes | None = None


def describe_cause(step: SlowStep) -> str | None:
    """Words the cause of a slow step, such as "in h.3.mlp (backward)" or "waiting for data"."""
    if step.cause not in _CAUSES:
        return describe_line(step).strip() or None
    text = _CAUSES[step.cause].format(where=where(step.module))
    if step.cause == "outside" and step.region:
        text = f"in the region {step.region}"
    if step.cause == "outside" and step.phase == "optimizer":
        text = "in the optimizer"
    elif step.phase and (step.module is not None or step.phase != "forward"):
        text += f" ({step.phase})"
    text += describe_line(step)
    return text if step.rank is None else f"{text} on rank {step.rank}"


def bucket_of(seconds: float) -> int:
    return int(math.log(max(1.0, seconds * 1e9), BUCKET_RATIO))


def middle_of(bucket: int) -> float:
    return math.pow(BUCKET_RATIO, min(bucket + 0.5, 4096)) / 1e9  # the limit avoids an overflow


def quantiles(histogram: Sequence[tuple[int, int]], least: float, most: float) -> list[float]:
    """The median, p90 and p99, each interpolated between the two nearest times as in numpy."""

    def nth(rank: int) -> float:
        below = 0
        for bucket, count in histogram if 0 < rank < last else ():
            below += count
            if below > rank:
                return min(max(middle_of(bucket), least), most)
        return most if rank else least

    last = max(0, sum(count for _, count in histogram) - 1)
    found = []
    for share in (0.5, 0.9, 0.99):
        part, whole = math.modf(share * last)
        low = nth(int(whole))
        found.append(low + part * (nth(int(whole) + 1) - low))
    return found
