"""Estimates how much of a change in step time could be noise.

A machine is slow for whole stretches, so steps are not independent draws, and the standard error of
their mean would be far too small. Instead, a run is cut into parts of consecutive steps. The range
of the parts' times stands for the range of repeated runs, and does not shrink with more steps.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from flopsx.result.steps import StepTimes, Stretch

# The second lowest and second highest of nine values enclose the median with 96% confidence.
_PARTS = 9
# Student's t at 95% by the number of parts, for runs with too few parts for order statistics.
_T = {2: 12.7, 3: 4.3, 4: 3.2}
# A whole run can be this much faster or slower than a repeat of it, whatever its own spread.
_LEAST_RATIO = {"long": 1.02, "short": 1.04, "few": 1.12, "fastest": 1.3}
_LONG_SECONDS = 1.0
_STALL_SECONDS = 0.05
_DOUBTED_SHARE = 1 / 4  # of the difference between the usual and the fastest step


class Interval(NamedTuple):
    """The growth of a step's time, as 0.25 for a quarter more, with its confidence interval.

    `steps` says which steps were compared: the "usual" ones, or the "fastest" on a busy machine.
    """

    growth: float
    low: float
    high: float
    steps: str = "usual"

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high


class _Range(NamedTuple):
    low: float
    middle: float
    high: float


def interval(
    before: StepTimes | None, after: StepTimes | None, more_work: float
) -> Interval | None:
    """`more_work` is the ratio of work per step, after to before. Each run needs several steps."""
    if before is None or after is None:
        return None

    def compared(
        range_of: Callable[[Sequence[Stretch]], _Range | None], by: str
    ) -> Interval | None:
        first, second = range_of(before.series), range_of(after.series)
        if first is None or second is None:
            return None
        ratios = (second.middle / first.middle, second.low / first.high, second.high / first.low)
        growth, low, high = (ratio / more_work - 1 for ratio in ratios)
        return Interval(growth, low, high, by)

    usual, fastest = compared(_usual, "usual"), compared(_fastest, "fastest")
    # Noise only adds time. If the fastest steps disagree with the usual ones, they do other work.
    blurred = usual and fastest and usual.is_noise and usual.low <= fastest.growth <= usual.high
    return fastest if fastest and blurred and not fastest.is_noise else usual


def is_noise_of_one_step(seconds: float, growth: float) -> bool:
    """Whether a single step, which has no spread, could have grown to `seconds` by chance."""
    before = seconds / (1 + growth)
    # A short step can double, and the machine can stall any step for a moment.
    return seconds - before <= min(before, before / 4 + 1.0) + _STALL_SECONDS


def _parts(series: Sequence[Stretch]) -> list[Sequence[Stretch]]:
    series = [each for each in series if each.steps and each.mean and each.min]
    if len(series) > 2 and series[0].mean == max(each.mean for each in series):
        series = series[1:]  # a warm-up step
    count = min(_PARTS, len(series))
    return [series[len(series) * n // count : len(series) * (n + 1) // count] for n in range(count)]


def _usual(series: Sequence[Stretch]) -> _Range | None:
    means = sorted(_seconds(part) / sum(each.steps for each in part) for part in _parts(series))
    if len(means) < 2:
        return None
    middle = statistics.median(means)
    if len(means) in _T:
        error = statistics.stdev(map(math.log, means)) / math.sqrt(len(means))
        ratio = max(math.exp(min(_T[len(means)] * error, 20)), _LEAST_RATIO["few"])
        return _Range(middle / ratio, middle, middle * ratio)
    trim = len(means) >= _PARTS - 1
    low, high = means[trim], means[-1 - trim]
    if _seconds(series) >= _LONG_SECONDS:
        return _at_least(low, middle, high, _LEAST_RATIO["long"])
    # Other processes can slow all of a short run, and slow the next run by a different amount.
    doubt = _DOUBTED_SHARE * max(0, middle - min(each.min for each in series if each.min))
    low, high = min(low, middle - doubt), max(high, middle + doubt)
    return _at_least(low, middle, high, _LEAST_RATIO["short"])


def _fastest(series: Sequence[Stretch]) -> _Range | None:
    least = sorted(min(each.min for each in part) for part in _parts(series))
    if len(least) <= max(_T):
        return None
    last = len(least) - 1
    high = least[last * 3 // 4 if len(least) == _PARTS else last // 2]
    return _at_least(least[0], least[last // 4], high, _LEAST_RATIO["fastest"])


def _at_least(low: float, middle: float, high: float, ratio: float) -> _Range:
    return _Range(min(low, middle / ratio), middle, max(high, middle * ratio))


def _seconds(stretches: Sequence[Stretch]) -> float:
    return sum(each.steps * each.mean for each in stretches)
