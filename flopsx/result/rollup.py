"""Adds children's costs to their parent's, and rows with one key to each other."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any, TypeVar

from flopsx.result.bulk import blanks, filled
from flopsx.result.cost import (
    COST_METRICS,
    NO_COST,
    Cost,
    PhaseCosts,
    by_phase,
    total_cost,
)
from flopsx.result.metrics import METRICS, Metric, metrics_named
from flopsx.result.tuples import all_fields, from_values

_Key = TypeVar("_Key", bound=Hashable)
# A named tuple, such as an Op: the fields that say what it is about, and then its metrics.
_Row = TypeVar("_Row", bound=tuple[Any, ...])


def roll_up(own: PhaseCosts, children: Sequence[PhaseCosts]) -> tuple[Cost, ...]:
    """A node's cost in each phase, from its own and its children's whole ones."""
    if not children:
        return tuple(by_phase(own))
    return tuple(map(_total, zip(by_phase(own), *map(by_phase, children), strict=True)))


def _total(costs: Sequence[Cost]) -> Cost:
    return NO_COST if all(map(is_, costs, repeat(NO_COST))) else total_cost(costs)


def costs_by(keys: Sequence[_Key], columns: Mapping[str, Sequence[Any]]) -> dict[_Key, Cost]:
    """One cost for each key, from columns with a value for each. A metric without one is None."""
    groups: dict[_Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    order = list(chain.from_iterable(groups.values()))
    ends = list(accumulate(map(len, groups.values())))
    slices = list(map(slice, [0, *ends], ends))

    def combined(metric: Metric) -> Iterable[Any]:
        column = columns.get(metric.name, ())
        unknown = column.count(None)
        if unknown == len(column):
            return repeat(None, len(groups))
        if not unknown and not any(column):
            return repeat(column[0], len(groups))
        parts = map(list(map(column.__getitem__, order)).__getitem__, slices)
        return map(metric.combine if unknown else metric.combine_known, parts)

    costs = filled(blanks(Cost, len(groups)), {each.name: combined(each) for each in COST_METRICS})
    return dict(zip(groups, costs, strict=True))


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
