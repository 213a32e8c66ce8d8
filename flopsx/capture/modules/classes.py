"""Caches facts about module classes."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

_Fact = TypeVar("_Fact")


def for_each_class(function: Callable[[type], _Fact]) -> Callable[[type], _Fact]:
    """Cache weakly, since the class of a parametrized module keeps that module alive."""
    known: WeakKeyDictionary[type, _Fact] = WeakKeyDictionary()

    def cached(kind: type) -> _Fact:
        try:
            return known[kind]
        except KeyError:
            return known.setdefault(kind, function(kind))

    return cached
