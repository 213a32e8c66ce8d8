"""Joins the ranks' steps. Ranks run side by side, so their work adds up and their time does not."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from flopsx.result.caveat import Kind
from flopsx.result.metrics import METRICS
from flopsx.result.parts.lines import summed_lines
from flopsx.result.profile import ProfileData
from flopsx.result.steps import Excess, Generation, RunTimes, SlowStep, StepTimes, WarmUp, quantiles
from flopsx.result.tables import Columns, combine_rows
from flopsx.storage.document import ProfileTables

SPLIT_MODEL = Kind(
    "shared samples",
    "The model is split over ranks, which may have worked on the same samples. So the job's "
    "samples and tokens are unknown, though each rank's profile has its own.",
)
_SUMS_PARTS = ("all_reduce", "reduce_scatter")

_SCALED = Kind(
    "scaled steps",
    "Some ranks' totals are scaled to the {count:,} observed steps of another.",
)
_SUMS_OF_THE_HEAD = ("wall_seconds", "samples", "tokens", "garbage_seconds", "overhead_seconds")


def is_split(tables: ProfileTables) -> bool:
    """Whether the rank is a stage of a pipeline, or has a layer that sums its output over ranks."""
    rows = zip(*(tables.collectives[name] for name in ("name", "module", "phase")), strict=True)
    sums = (module and phase == "forward" and name in _SUMS_PARTS for name, module, phase in rows)
    head = tables.head
    return bool((head.rank and head.rank.stages) or ((head.samples or head.tokens) and any(sums)))


def step_fields(ranks: Mapping[int, ProfileData], is_split: bool) -> dict[str, Any]:
    """The merged profile's fields about steps."""
    by_rank = dict(sorted(ranks.items()))
    heads = list(by_rank.values())
    times = _pooled([head.step_times for head in heads])
    if times and is_split:
        times = replace(times, samples_per_second=None, tokens_per_second=None)
    padded = [(head.padding, head.tokens or 1) for head in heads if head.padding is not None]
    runs = [head.run for head in heads if head.run]
    generations = [head.generation for head in heads if head.generation]
    first_token = _pooled([each.first_token for each in generations])
    return {
        "step_times": times,
        "slowest_steps": _slowest(by_rank),
        "warm_up": _warm_up(by_rank),
        "samples": None if is_split else _sum(head.samples for head in heads),
        "tokens": None if is_split else _sum(head.tokens for head in heads),
        "padding": sum(a * n for a, n in padded) / sum(n for _, n in padded) if padded else None,
        "run": RunTimes._make(map(fmean, zip(*runs, strict=True))) if runs else None,
        "generation": first_token
        and Generation(first_token, _pooled([each.between_tokens for each in generations])),
        "garbage_seconds": _sum(head.garbage_seconds for head in heads),
    }


def _sum(values: Iterable[Any]) -> Any:
    """The sum over the ranks, or None if any rank lacks the figure."""
    known = list(values)
    return None if None in known else sum(known)


def _pooled(given: Sequence[StepTimes | None]) -> StepTimes | None:
    """Step times with quantiles over all ranks, and the mean and series of the slowest rank."""
    if not (known := [each for each in given if each]):
        return None
    counts: Counter[int] = Counter()
    for each in known:
        counts.update(dict(each.histogram))
    histogram = tuple(sorted(counts.items()))
    least, most = min(each.min for each in known), max(each.max for each in known)
    median, p90, p99 = quantiles(histogram, least, most)
    return replace(
        max(known, key=lambda each: each.mean),
        count=max(each.count for each in known),
        median=median,
        p90=p90,
        p99=p99,
        max=most,
        min=least,
        samples_per_second=_sum(each and each.samples_per_second for each in given),
        tokens_per_second=_sum(each and each.tokens_per_second for each in given),
        histogram=histogram,
    )


def _slowest(heads: Mapping[int, ProfileData]) -> tuple[SlowStep, ...]:
    by_index: dict[int, list[SlowStep]] = {}
    for rank, head in heads.items():
        for step in head.slowest_steps:
            by_index.setdefault(step.index, []).append(replace(step, rank=rank))
    steps = sorted(map(_culprit, by_index.values()), key=lambda step: -step.seconds)
    return tuple(steps[: max(len(head.slowest_steps) for head in heads.values())])


def _warm_up(heads: Mapping[int, ProfileData]) -> WarmUp | None:
    """The excesses add up as the modules' times do, and the wall time is the slowest rank's."""
    if not (known := {rank: head.warm_up for rank, head in heads.items() if head.warm_up}):
        return None
    return WarmUp(
        _culprit([replace(each.step, rank=rank) for rank, each in known.items()]),
        max(each.wall_seconds for each in known.values()),
        sum(each.data_seconds for each in known.values()) / len(heads),
        sum(each.garbage_seconds for each in known.values()),
        combine_rows(Excess, (row for each in known.values() for row in each.excesses)),
        summed_lines(row for each in known.values() for row in each.lines),
    )


def _culprit(records: Sequence[SlowStep]) -> SlowStep:
    """The record of the rank that delayed a step. A rank that was in a collective only waited."""
    most = max(each.lost_seconds or 0.0 for each in records)
    losers = [each for each in records if 2 * (each.lost_seconds or 0.0) >= most]
    chosen = max(losers, key=lambda each: (each.cause != "collective", each.lost_seconds or 0.0))
    return replace(chosen, seconds=max(each.seconds for each in records))


def scaled_like(first: ProfileData, tables: ProfileTables) -> ProfileTables:
    """Return a rank's totals for as many observed steps as `first` has.

    Under every="auto", ranks that ran the same steps may have observed unlike shares of them.
    """
    head = tables.head
    if head.steps in (0, first.steps) or not first.steps or not _ran_alike(head, first):
        return tables

    def scale(value: Any) -> Any:
        if isinstance(value, int):
            return (2 * value * first.steps + head.steps) // (2 * head.steps)
        return value and value * first.steps / head.steps

    def scaled(table: Columns) -> Columns:
        summed = (name for name in table if name.rpartition(".")[2] in METRICS)
        return {**table, **{name: tuple(map(scale, table[name])) for name in summed}}

    sums = {name: scale(getattr(head, name)) for name in _SUMS_OF_THE_HEAD}
    sums["lines"] = head.lines and tuple(
        each._replace(seconds=scale(each.seconds), syncs=scale(each.syncs)) for each in head.lines
    )
    caveats = (*head.caveats, _SCALED(count=first.steps))
    return ProfileTables(
        replace(head, steps=first.steps, caveats=caveats, **sums), *map(scaled, tables[1:])
    )


def _ran_alike(a: ProfileData, b: ProfileData) -> bool:
    counts = [each.step_times and each.step_times.count + bool(each.warm_up) for each in (a, b)]
    return counts[0] is not None and counts[0] == counts[1]
