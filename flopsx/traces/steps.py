"""Works out the times of a trace's steps, and recognizes a warm-up."""

import math
import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from flopsx.combine.warm_up import Times, excesses_of, is_warm_up, relative_work
from flopsx.result.steps import SlowStep, StepTimes, Stretch, WarmUp, bucket_of, quantiles
from flopsx.traces.accounts import Account, Call, Row
from flopsx.traces.device import Device
from flopsx.traces.host.sweep import Host
from flopsx.traces.tables import Tables

_MOST_STRETCHES = 256
_MOST_SLOWEST = 5


def step_fields(host: Host, device: Device, tables: Tables, macs: int) -> dict[str, Any]:
    """A step ends when both the host and the device have finished it, as in a live profile."""
    if not host.steps:
        return {}
    begin = max(host.steps[0][0], device.backlog_end or host.steps[0][0])
    loading, compiling = (_by_step(host, each) for each in (host.loading, host.compiling))
    seconds, on_device = [], 0
    for index, (start, end) in enumerate(host.steps):
        # A schedule with several cycles leaves steps out between those that it records.
        begin, finished = max(begin, start), device.step_ends.get(index, end)
        on_device += finished > end
        end = max(begin, end, finished)
        seconds.append(max(0.0, (end - begin) / 1e9 - compiling[index]))
        begin = end
    follows_device, fields = 2 * on_device >= len(seconds), {}
    first, later = 0, len(seconds) - 1
    if later:
        times = _times_of(seconds, 1, follows_device)
        work = relative_work(tables.macs_in_first_step, macs, later)
        if is_warm_up(seconds[0], times, work):
            first, share = 1, work / later
            fields["warm_up"] = WarmUp(
                _slow_step(0, seconds, loading),
                max(0.0, seconds[0] - work * times.mean),
                max(0.0, loading[0] - share * sum(loading[1:])),
                excesses=excesses_of(*_times_by_place(host, tables), share),
            )
    slowest = sorted(range(first, len(seconds)), key=lambda index: -seconds[index])
    return fields | {
        "step_times": _times_of(seconds, first, follows_device),
        "slowest_steps": tuple(
            _slow_step(each, seconds, loading) for each in slowest[:_MOST_SLOWEST]
        ),
    }


def _by_step(host: Host, ranges: Sequence[tuple[int, int]]) -> list[float]:
    starts, seconds = [start for start, _ in host.steps], [0.0] * len(host.steps)
    for start, end in ranges:
        if index := bisect_right(starts, start):
            seconds[index - 1] += (end - start) / 1e9
    return seconds


def _times_of(every: Sequence[float], first: int, follows_device: bool) -> StepTimes:
    seconds = every[first:]
    histogram = tuple(sorted(Counter(map(bucket_of, seconds)).items()))
    size = math.ceil(len(seconds) / _MOST_STRETCHES)
    parts = {at: every[at : at + size] for at in range(first, len(every), size)}
    _, p90, p99 = quantiles(histogram, min(seconds), max(seconds))
    median = statistics.median(seconds)
    return StepTimes(
        count=len(seconds),
        median=median,
        p90=max(median, p90),
        p99=max(median, p99),
        max=max(seconds),
        min=min(seconds),
        mean=statistics.fmean(seconds),
        deviation=statistics.stdev(seconds) if len(seconds) > 1 else 0.0,
        follows_device=follows_device,
        histogram=histogram,
        series=tuple(
            Stretch(at, len(part), statistics.fmean(part), min(part), max(part))
            for at, part in parts.items()
        ),
    )


def _slow_step(index: int, seconds: Sequence[float], loading: Sequence[float]) -> SlowStep:
    lost = seconds[index] - statistics.median(seconds)
    for_data = loading[index] - statistics.median(loading)
    if SlowStep(index, seconds[index]).stands_out(seconds[index] - lost) and lost < 2 * for_data:
        return SlowStep(index, seconds[index], cause="loading", lost_seconds=min(lost, for_data))
    return SlowStep(index, seconds[index])


def _times_by_place(host: Host, tables: Tables) -> tuple[Times, Times]:
    """Returns the times of the first step, and those of all steps."""
    in_first: Times = defaultdict(lambda: [0.0, 0.0])
    in_all: Times = defaultdict(lambda: [0.0, 0.0])
    for each in host.ledger.totals:
        assert isinstance(each, Account | Row | Call)
        account = each if isinstance(each, Account) else each.account
        name = (
            each.label.name
            if type(each) is Row
            else each.message.name
            if type(each) is Call
            else None
        )
        if type(each) is Call and name is None:
            continue
        place = tables.name_of(account), account.phase
        pairs = (each.first_host, each.first_kernel), (each.host, each.kernel or 0)
        for times, (on_host, on_device) in zip((in_first, in_all), pairs, strict=True):
            times[(*place, name)][0] += on_host / 1e9
            times[(*place, name)][1] += on_device / 1e9
            if type(each) is Row:  # an account has the host time of its ops, but not their kernels
                times[(*place, None)][1] += on_device / 1e9
    return in_first, in_all
