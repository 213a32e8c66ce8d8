"""Groups and sums records by a key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def sum_by_key(pairs: Iterable[tuple[_Key, float]]) -> defaultdict[_Key, float]:
    """Adds up the amounts of (key, amount) pairs. A key that has no pair gives 0."""
    totals: defaultdict[_Key, float] = defaultdict(int)
    for key, amount in pairs:
        totals[key] += amount
    return totals
