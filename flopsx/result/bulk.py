"""Makes many instances of a frozen class at once, in a quarter of the time of its constructor."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import fields, make_dataclass
from functools import cache
from itertools import repeat
from typing import Any, TypeVar

_Record = TypeVar("_Record")


def records(kind: type[_Record], columns: Mapping[str, Iterable[Any]]) -> list[_Record]:
    """From a column for each field, as many as the shortest has values."""
    return frozen(kind, drafts(kind, columns))


def drafts(kind: Any, columns: Mapping[str, Iterable[Any]]) -> list[Any]:
    """Their fields can be assigned until they are `frozen`."""
    return list(map(_thawed(kind), *(columns[field.name] for field in fields(kind))))


def frozen(kind: type[_Record], made: list[Any]) -> list[_Record]:
    deque(map(setattr, made, repeat("__class__"), repeat(kind)), maxlen=0)
    return made


@cache
def _thawed(kind: Any) -> type:
    """A subclass with plain assignment, where a frozen class makes a call for each field."""
    plain = make_dataclass("Draft", [field.name for field in fields(kind)], repr=False, eq=False)
    methods = {"__setattr__": object.__setattr__, "__delattr__": object.__delattr__}
    return type("Draft", (kind,), {"__slots__": (), "__init__": vars(plain)["__init__"], **methods})
