"""Chooses the rows of a diff's tables: folds numbered blocks, then cuts the smallest changes."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from flopsx.combine.diff import Change, Figures
from flopsx.reports.table import folding
from flopsx.result.grouping import grouped
from flopsx.result.metrics import add_up
from flopsx.result.profile import ProfileData

LEAST_SHARE = 0.01
_FEWEST_TO_FOLD = 3


def folded_modules(
    changes: Sequence[Change], profiles: Iterable[ProfileData], by: str
) -> list[Change]:
    """Joins the changes of the modules that share a row in both profiles' reports."""
    first, second = map(_groups, profiles)
    return _folded(changes, lambda change: (first.get(change.name), second.get(change.name)), by)


def folded_ops(changes: Sequence[Change], by: str) -> list[Change]:
    """Joins the changes of ops that differ only in a number, as a compiler's fused ops do."""

    def kind(change: Change) -> Hashable:
        return re.sub(r"_\d+$", "_*", change.name or ""), not change.before, not change.after

    return _folded(changes, kind, by)


def _folded(changes: Sequence[Change], kind: Callable[[Change], Hashable], by: str) -> list[Change]:
    """Joins the changes of each kind. A change that stands out keeps a row of its own."""
    rows = []
    for group in grouped(changes, kind).values():  # each group has its largest change first
        sizes = [size_of(change, by) for change in group]
        usual, whole = sizes[len(sizes) // 2], sum(sizes)
        apart = sum(size > 4 * usual and size > whole / 5 for size in sizes)
        rest = group[apart:]
        rows += group if len(rest) < _FEWEST_TO_FOLD else [*group[:apart], _joined(rest)]
    return sorted(rows, key=lambda row: -size_of(row, by))


def notable(rows: Sequence[Change], metrics: Iterable[str]) -> list[Change]:
    """Returns the rows with 1% of all the change in a metric, or else all rows that changed."""
    least = {key: LEAST_SHARE * sum(size_of(row, key) for row in rows) for key in metrics}
    kept = [row for row in rows if any(0 < low <= size_of(row, key) for key, low in least.items())]
    return kept or [
        row for row in rows if None in row[1:] or any(size_of(row, key) for key in least)
    ]


def size_of(change: Change, metric: str) -> float:
    return abs(change.delta(metric) or 0)


def _groups(profile: ProfileData) -> dict[str | None, int]:
    builds = folding.number_builds(profile.total)
    numbers: dict[str | None, int] = {}
    pending = [[profile.total]]
    while pending:
        for _, nodes in folding.child_groups(pending.pop(), builds):
            numbers |= dict.fromkeys((node.name for node in nodes), len(numbers))
            pending.append(nodes)
    return numbers


def _joined(group: Sequence[Change]) -> Change:
    name = folding.common_name(change.name or "" for change in group)
    before, after = (_sum([change[side] for change in group]) for side in (1, 2))
    return Change(f"{name} ×{len(group)}", before, after)


def _sum(parts: Sequence[Any]) -> Figures | None:
    return None if parts[0] is None else Figures._make(map(add_up, zip(*parts, strict=True)))
