"""Finds problems with steps: drift, waits for data, and padding."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.result.parts.lines import describe_line
from flopsx.result.steps import StepTimes, Stretch

_LEAST_DRIFT_STEPS = 32
_LEAST_DRIFT, _LEAST_RISE = 1.2, 1.02  # over the run, and from each quarter to the next
_LEAST_LOADING = 0.1
_LEAST_PADDING = 0.2


def step_findings(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    if profile.step_times:
        yield from _drift(profile.step_times)
    if evidence.wall and (seconds := evidence.data_wait_seconds) >= _LEAST_LOADING * evidence.wall:
        line = evidence.main_line([None], seconds, in_loader=True)
        text = (
            f"Waiting for data takes {evidence.describe_time(seconds)}{describe_line(line)}. "
            "Give the DataLoader more workers and persistent_workers=True, or prepare the data "
            "beforehand."
        )
        yield Finding("loading", evidence.share(seconds), text).at(line)
    if profile.padding and profile.padding >= _LEAST_PADDING:
        yield Finding(
            "padding",
            profile.padding,
            f"{profile.padding:.0%} of the tokens are padding. Pad each batch only to its longest "
            "sequence, and batch sequences of like length together or pack them.",
        )


def _drift(times: StepTimes) -> Iterator[Finding]:
    size = len(times.series) // 4
    if times.count < _LEAST_DRIFT_STEPS or not size:
        return
    usual = list(map(_without_slowest, times.series[-4 * size :]))
    quarters = [median(usual[start : start + size]) for start in range(0, 4 * size, size)]
    first, last = quarters[0], quarters[-1]
    is_steady = all(later >= _LEAST_RISE * each for each, later in pairwise(quarters))
    if first > 0 and last >= _LEAST_DRIFT * first and is_steady:
        yield Finding(
            "drift",
            1 - first / fmean(quarters),
            f"Steps drift slower: those of the last quarter take {last / first - 1:.0%} longer "
            "than those of the first. Look for a list, a cache or an autograd graph that grows, "
            "for longer inputs, or for a device that throttles.",
        )


def _without_slowest(stretch: Stretch) -> float:
    if stretch.steps < 2:
        return stretch.mean
    return (stretch.mean * stretch.steps - stretch.max) / (stretch.steps - 1)
