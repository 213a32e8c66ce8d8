"""How long the steps took, what held up the slowest, and where the rest of the run went."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.units import where

# Bucket n holds the times from BUCKET_RATIO**n nanoseconds on. Its middle is within 1% of them all.
BUCKET_RATIO = 1.02

# What can hold a step up, and how a sentence says it.
CAUSES = {
    "module": "{where}",
    "loading": "waiting for data",
    "garbage collection": "in garbage collection",
    "compiling": "compiling",
    "collective": "in a collective {where}",
    "outside": "outside any module",
}


class Stretch(NamedTuple):
    """So many `steps` in a row from the index `first` on, and their seconds."""

    first: int
    steps: int
    mean: float
    min: float
    max: float


@dataclass(frozen=True, slots=True)
class StepTimes:
    """The seconds of every step after the first `skip`, whether or not it was observed.

    The quantiles are within 1%. `mean`, `deviation` (the standard one) and the rates leave
    compiling out, as `wall_seconds` does. `histogram` has the pairs of bucket and count, and
    `series` all the steps in order, in 256 stretches at most.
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


@dataclass(frozen=True, slots=True)
class SlowStep:
    """`cause` lost the most against a usual step, namely `lost_seconds`. It is one of `CAUSES`.

    It is None if nothing stands out, or if the step was not `observed` and only modules could say.
    `module`, `phase` and `region` say where the time went, as far as that applies. In a merged
    profile, `rank` is where it was lost.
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


class RunTimes(NamedTuple):
    """Seconds on the host's clock, which add up to the whole run.

    `training` is all the steps, skipped ones too, less their waiting for `data`.
    """

    training: float
    data: float
    evaluation: float
    saving: float
    compiling: float
    other: float

    @property
    def seconds(self) -> float:
        return sum(self)


@dataclass(frozen=True, slots=True)
class Generation:
    """The calls of `generate()`. A token's time is that of one pass, for the whole batch."""

    first_token: StepTimes
    between_tokens: StepTimes | None = None


def describe_cause(step: SlowStep) -> str | None:
    """Such as "in h.3.mlp (backward)", or "waiting for data"."""
    if step.cause not in CAUSES:
        return None
    text = CAUSES[step.cause].format(where=where(step.module))
    if step.cause == "outside" and step.region:
        text = f"in the region {step.region}"
    if step.cause == "outside" and step.phase == "optimizer":
        text = "in the optimizer"
    elif step.phase and (step.module is not None or step.phase != "forward"):
        text += f" ({step.phase})"
    return text if step.rank is None else f"{text} on rank {step.rank}"


def bucket_of(seconds: float) -> int:
    return int(math.log(max(1.0, seconds * 1e9), BUCKET_RATIO))


def middle_of(bucket: int) -> float:
    return math.pow(BUCKET_RATIO, min(bucket + 0.5, 4096)) / 1e9  # a damaged file may have any


def quantiles(histogram: Sequence[tuple[int, int]], least: float, most: float) -> list[float]:
    """The median, p90 and p99. Each lies between the two nearest times, as numpy's do."""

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
