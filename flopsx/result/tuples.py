"""Named tuples that gain fields and keep their length, as `os.stat_result` does.

Programs unpack a public named tuple, slice it and compare it with plain ones, so it cannot grow.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, ClassVar, TypeVar

_Self = TypeVar("_Self", bound="LaterFields")


class LaterFields:
    """Stands before a named tuple among the bases of a class, which declares the later fields.

    Those are attributes with defaults, and are given by keyword. `more` names further ones, whose
    default is None. Defaults stay in the class, so a field that is not set costs nothing.
    """

    __slots__ = ()
    _later: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, more: Iterable[str] = ()) -> None:
        declared = {name: getattr(cls, name, None) for name in inspect.get_annotations(cls)}
        cls._later = cls._later | declared | dict.fromkeys(more)
        for name, default in cls._later.items():
            setattr(cls, name, default)

    def __new__(cls: type[_Self], /, *values: Any, **fields: Any) -> _Self:
        later = {name: fields.pop(name) for name in cls._later if name in fields}
        return _with(super().__new__(cls, *values, **fields), later)

    def _replace(self: _Self, /, **fields: Any) -> _Self:
        later = vars(self) | {name: fields.pop(name) for name in self._later if name in fields}
        changed: _Self = super()._replace(**fields)  # type: ignore[misc]
        return _with(changed, later)

    __replace__ = _replace

    def __eq__(self, other: object) -> bool:
        """Any other tuple is compared with the items alone."""
        same = super().__eq__(other)
        if same is not True or type(other) is not type(self):
            return same
        return vars(self) == vars(other) or self._later | vars(self) == self._later | vars(other)

    def __ne__(self, other: object) -> bool:
        same = self.__eq__(other)
        return same if same is NotImplemented else not same

    __hash__: Any = tuple.__hash__

    def __repr__(self) -> str:
        given = [name for name, default in self._later.items() if getattr(self, name) != default]
        later = "".join(f", {name}={getattr(self, name)!r}" for name in given)
        return f"{super().__repr__()[:-1]}{later})"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"cannot set {name!r}: a {type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"cannot delete {name!r}: a {type(self).__name__} is immutable")


def _with(record: _Self, later: Mapping[str, Any]) -> _Self:
    if later:
        vars(record).update(later)
    return record


def later_fields(kind: Any) -> dict[str, Any]:
    """Those of any named tuple, with their defaults."""
    return getattr(kind, "_later", {})


def all_fields(kind: Any) -> tuple[str, ...]:
    return (*kind._fields, *later_fields(kind))


def from_values(kind: Any, values: Sequence[Any]) -> Any:
    """From a value for each of `all_fields`."""
    length = len(kind._fields)
    record = tuple.__new__(kind, values[:length])
    if len(values) > length and [*values[length:]] != [*kind._later.values()]:
        vars(record).update(zip(kind._later, values[length:], strict=True))
    return record


def from_columns(
    kind: Any, columns: Mapping[str, Sequence[Any]], chosen: Sequence[bool]
) -> tuple[Any, ...]:
    """The chosen rows, from a column for each of `all_fields`."""
    rows = compress(zip(*(columns[name] for name in kind._fields), strict=True), chosen)
    records = tuple(map(tuple.__new__, repeat(kind), rows))
    for name, default in later_fields(kind).items():
        if columns[name].count(default) < len(chosen):
            for record, value in zip(records, compress(columns[name], chosen), strict=True):
                record.__dict__[name] = value
    return records
