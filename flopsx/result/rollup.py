"""Adds children's costs to their parent's, and rows with one key to each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import add, attrgetter, is_, itemgetter
from typing import Any, TypeVar

from flopsx.result.bulk import records
from flopsx.result.cost import (
    COST_METRICS,
    NO_COST,
    PHASES,
    Cost,
    PhaseCosts,
    by_phase,
    total_cost,
)
from flopsx.result.metrics import METRICS, Metric, metrics_named
from flopsx.result.tuples import all_fields, from_values

ByPhase = dict[str, list[Cost]]
# A named tuple, such as an Op: the fields that say what it is about, and then its metrics.
_Row = TypeVar("_Row", bound=tuple[Any, ...])


def roll_up(own: PhaseCosts, children: Sequence[PhaseCosts]) -> tuple[Cost, ...]:
    """A node's cost in each phase, from its own and its children's whole ones."""
    if not children:
        return tuple(by_phase(own))
    return tuple(map(_total, zip(by_phase(own), *map(by_phase, children), strict=True)))


def _total(costs: Sequence[Cost]) -> Cost:
    return NO_COST if all(map(is_, costs, repeat(NO_COST))) else total_cost(costs)


def costs_by(
    owners: Iterable[int],
    count: int,
    columns: Mapping[str, Sequence[Any]],
    nothing: Cost,
    links: Mapping[int, Iterable[int]],
) -> tuple[ByPhase, ByPhase]:
    """The costs of `count` numbered owners without their parts, and with them.

    Each row has an owner and a "phase", and a metric without a column stays as it is in `nothing`.
    `links` has the parts of each owner that has any, and parts come before what they are part of.
    """
    starts = {phase: index * count for index, phase in enumerate(PHASES)}
    cells = list(map(add, map(starts.__getitem__, columns["phase"]), owners))
    totals = {}
    for metric in COST_METRICS:
        column, blank = columns.get(metric.name, ()), getattr(nothing, metric.name)
        if column.count(blank) < len(column):
            totals[metric] = [blank] * (len(PHASES) * count)
            metric.combine_into(totals[metric], cells, column)

    def made(cells: Collection[int], others: list[Cost]) -> list[Cost]:
        values: dict[str, Iterable[Any]] = {
            each.name: map(totals[each].__getitem__, cells)
            if each in totals
            else repeat(getattr(nothing, each.name), len(cells))
            for each in COST_METRICS
        }
        costs = others.copy()
        for cell, cost in zip(cells, records(Cost, values), strict=True):
            costs[cell] = cost
        return costs

    used = set(cells)
    own = made(used, [nothing] * (len(PHASES) * count))
    sources, targets = [], []
    for start in map(starts.__getitem__, set(columns["phase"])):
        for owner, parts in links.items():
            for part in parts:
                if start + part in used:
                    sources.append(start + part)
                    targets.append(start + owner)
                    used.add(start + owner)
    for metric, values in totals.items():
        metric.combine_into(values, targets, map(values.__getitem__, sources))
    whole = made(set(targets), own)
    return (
        {phase: own[start : start + count] for phase, start in starts.items()},
        {phase: whole[start : start + count] for phase, start in starts.items()},
    )


@cache
def layout_of(kind: Any) -> tuple[tuple[str, ...], tuple[Metric, ...]]:
    """The key fields of a kind of row, and its metrics."""
    names = all_fields(kind)
    start = next(index for index, name in enumerate(names) if name in METRICS)
    return names[:start], metrics_named(names[start:])


def combine_rows(kind: type[_Row], rows: Iterable[_Row]) -> tuple[_Row, ...]:
    """One row for each key."""
    keys, metrics = layout_of(kind)
    key_of, given = itemgetter(slice(len(keys))), tuple(rows)
    if len(set(map(key_of, given))) == len(given):
        return given
    amounts_of = attrgetter(*(metric.name for metric in metrics))
    found: dict[Any, _Row] = {}
    for key, row in zip(map(key_of, given), given, strict=True):
        if (twin := found.get(key)) is not None:
            pairs = zip(amounts_of(twin), amounts_of(row), strict=True)
            row = from_values(kind, (*key, *map(Metric.combine, metrics, pairs)))
        found[key] = row
    return tuple(found.values())
