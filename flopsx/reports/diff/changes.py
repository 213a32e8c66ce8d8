"""The difference of two profiles, as text."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.combine.diff import METRICS, Change, DiffData, count_of
from flopsx.reports.diff.folded_changes import folded_modules, folded_ops, notable
from flopsx.reports.formats import terminal
from flopsx.reports.formats.text_tables import SHARED
from flopsx.reports.table.columns import COLUMNS
from flopsx.reports.table.rows import label_of

_SAME = "="
# A remark is added if the change of the means differs this much from that of the usual steps.
_NOTABLE_GAP = 0.05


def render(diff: DiffData[Any], top: int = 15) -> str:
    modules = folded_modules(diff.modules, diff.profiles, diff.by)
    lines = [*terminal.prose([*_answer(diff), _extent(diff), ""]), *_totals(diff)]
    for title, changes in (("module", modules), ("op", folded_ops(diff.ops, diff.by))):
        beside = "flops" if diff.by != "flops" else "params" if title == "module" else "bytes"
        shown = notable(changes, (diff.by, beside))[:top]
        if shown:
            lines += ["", *_table(title, shown, diff.by, beside)]
        if 0 < len(shown) < len(changes):
            lines.append(f"and {len(changes) - len(shown):,} more")
    if not diff.modules and not diff.ops:
        lines += ["", "No module or op changed."]
    return "\n".join([*lines, "", *terminal.prose(_remarks(diff))])


def name_of(metric: str, per: str, title: str | None = None) -> str:
    if metric == "memory":
        return "peak memory"
    return (title or metric) + f" per {per}" * (metric != "params")


def _time_sentence(diff: DiffData[Any]) -> str:
    """Returns the verdict on the change in time, without a full stop."""
    what, found = f"time per {diff.per}", diff.interval
    if found is None:
        mean = units.growth(diff.total.growth("time"))
        return f"{what} {mean}, which may be noise" if mean else f"{what} is the same"
    growth, low, high = (
        units.growth(each) or "0%" for each in (found.growth, found.low, found.high)
    )
    if found.is_noise:
        return f"{what} is within the noise: {growth} ({low} to {high})"
    times = max(1 + found.growth, 1 / (1 + found.growth))
    verdict = f"{times:,.1f} times " * (times >= 1.5) + ("slower" if found.growth > 0 else "faster")
    return f"{verdict}: {what} {growth} ({low} to {high})"


def _answer(diff: DiffData[Any]) -> Iterator[str]:
    def sentence(metric: str) -> str:
        if metric == "time":
            return _time_sentence(diff)
        what = name_of(metric, diff.per, COLUMNS[metric].title)
        return f"{what} {units.growth(diff.total.growth(metric)) or 'did not change'}"

    yield f"flopsx: {sentence(diff.by)}"
    other = "flops" if diff.by == "time" else "time"
    if diff.total.delta(other) is not None:
        text = sentence(other)
        yield f"{text[0].upper()}{text[1:]}."


def _extent(diff: DiffData[Any]) -> str:
    def steps(profile: Analyzed) -> str:
        work = [
            f"{units.count(count / profile.steps)} {unit}{'s' * (count != profile.steps)}"
            for unit in ("sample", "token")
            if (count := count_of(profile, unit))
        ]
        return units.plural(profile.steps, "step") + f" of {' and '.join(work)}" * bool(work)

    before, after = map(steps, diff.profiles)
    return f"Each profile has {before}." if before == after else f"{before} before, {after} after."


def _totals(diff: DiffData[Any]) -> list[str]:
    rows = [
        [COLUMNS[metric].title, *_cells(diff.total, metric)]
        for metric in METRICS
        if diff.total.values(metric) != (None, None) and metric != "shared_seconds"
    ]
    return _table_of([[f"per {diff.per}", "before", "after", "change", ""]], rows)


def _table(title: str, changes: Sequence[Change], by: str, beside: str) -> list[str]:
    rows = [[label_of(each.name), *_cells(each, by), _signed(each, beside)] for each in changes]
    sides = [(each.before, each.after) for each in changes]
    for column, figures in enumerate(zip(*sides, strict=True), 1):
        shared = [bool(each and each.shared_seconds) for each in figures]
        if by == "time" and any(shared):
            for row, is_shared in zip(rows, shared, strict=True):
                row[column] += SHARED if is_shared else " "
    ranked = COLUMNS[by].title
    headings = [
        ["", *[ranked] * 3, "", COLUMNS[beside].title],
        [title, "before", "after", "change", "", "change"],
    ]
    return _table_of(headings, rows)


def _table_of(headings: list[list[str]], rows: list[list[str]]) -> list[str]:
    """Lays out a table. After the name, before and after, columns with no change are left out."""
    telling = [
        index
        for index, cells in enumerate(zip(*rows, strict=True))
        if index < 3 or set(cells) - {"", _SAME}
    ]
    return terminal.table([[row[index] for index in telling] for row in (*headings, *rows)])


def _cells(change: Change, metric: str) -> list[str]:
    return [
        *map(COLUMNS[metric].show, change.values(metric)),
        _signed(change, metric),
        "removed" if change.after is None else units.growth(change.growth(metric)),
    ]


def _signed(change: Change, metric: str) -> str:
    if not (delta := change.delta(metric)):
        return "" if delta is None else _SAME
    return ("+" if delta > 0 else "-") + COLUMNS[metric].show(abs(delta))


def _remarks(diff: DiffData[Any]) -> Iterator[str]:
    found, mean = diff.interval, diff.total.growth("time")
    if found is None and mean:
        yield (
            "The noise is unknown, since a profile lacks the times of several steps: call step() "
            "in the loop, or use measure(repeat=20)."
        )
    elif found and found.steps == "fastest":
        yield "The steps varied so much that the verdict compares the fastest. Tables show means."
    elif found and not math.isclose(1 + found.growth, 1 + (mean or 0), rel_tol=_NOTABLE_GAP):
        yield "The verdict compares typical steps. Tables show means, which a slow step can move."
    if found and found.is_noise and diff.by == "time" and diff.modules:
        yield "Changes in the time of modules and ops may be noise as well."
    if diff.by == "time" and any(each.total.all_phases.shared_seconds for each in diff.profiles):
        yield f"{SHARED} marks a time with estimated shares of kernels that span modules."
    if diff.modules:
        yield "A module's figures leave out its children's."
    yield from diff.notes
    first, second = (list(_caveats(profile)) for profile in diff.profiles)
    yield from (f"Before: {each}" for each in first if each not in second)
    yield from (f"After: {each}" for each in second if each not in first)
    yield from (each for each in first if each in second)


def _caveats(profile: Analyzed) -> Iterator[str]:
    """Yields the caveats that could make two profiles look more or less alike than they are."""
    if profile.uncounted:
        names = units.excerpt(profile.uncounted, lambda op: op.name, "uncounted")
        yield f"Not counted, because flopsx has no formula for them: {', '.join(names)}."
    if profile.dropped_timings:
        dropped = units.plural(profile.dropped_timings, "device timing")
        yield f"{dropped} dropped, so stream times are too low."
    yield from profile.notes
