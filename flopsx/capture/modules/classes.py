"""Facts about a class of modules, worked out once."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

_Fact = TypeVar("_Fact")


def for_each_class(function: Callable[[type], _Fact]) -> Callable[[type], _Fact]:
    """A cache that keeps no class alive: that of a parametrized module holds the module."""
    known: WeakKeyDictionary[type, _Fact] = WeakKeyDictionary()

    def cached(kind: type) -> _Fact:
        try:
            return known[kind]
        except KeyError:
            return known.setdefault(kind, function(kind))

    return cached
