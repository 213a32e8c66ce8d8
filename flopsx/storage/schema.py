"""The types that a file is decoded into, and the way from them to the result's own.

Each is a mirror of a result type, made from its annotations: it has the same fields, and is much
cheaper to build. So a field that is added with a default needs nothing here.
"""

import dataclasses
import operator
from collections.abc import Collection, Iterator, Sequence
from functools import cache, reduce
from types import GenericAlias, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from flopsx.result.cost import PhaseCosts
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.result.tuples import from_values, later_fields
from flopsx.storage.records import field_names, is_record

# Far above any real count, and low enough that sums and ratios of numbers stay finite.
LARGEST = 1e60

_NUMBERS = {
    int: Annotated[int, msgspec.Meta(ge=0)],
    float: Annotated[float, msgspec.Meta(ge=0, lt=LARGEST)],
}


def real(value: Any, **given: Any) -> Any:
    """The result's own type for a decoded value. `given` are fields that it need not have."""
    if kind := getattr(value, "_real", None):
        if issubclass(kind, tuple):
            return from_values(kind, [real(getattr(value, name)) for name in field_names(kind)])
        for name in field_names(kind):
            if name not in given:
                given[name] = real(getattr(value, name))
        return kind(**given)
    if type(value) is tuple:
        return tuple(map(real, value))
    if type(value) is dict:
        return {key: real(item) for key, item in value.items()}
    return value


@cache
def _mirror(annotation: Any) -> Any:
    if is_record(annotation):
        return _struct(annotation)
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (None, Literal):
        return _NUMBERS.get(annotation, annotation)
    parts = tuple(map(_mirror, parts))
    return reduce(operator.or_, parts) if origin in (Union, UnionType) else origin[parts]


def _struct(kind: Any, *changed: tuple[Any, ...], without: Collection[str] = ()) -> Any:
    hints = get_type_hints(kind)
    without = {*without, *(field[0] for field in changed)}
    fields: list[Any] = [
        (name, _mirror(hints[name]), default)
        for name, default in _defaults(kind)
        if name not in without
    ]
    # Decoded values hold no cycles, and a large job has millions for the collector to visit.
    return msgspec.defstruct(
        kind.__name__, [*fields, *changed], namespace={"_real": kind}, kw_only=True, gc=False
    )


def _defaults(kind: Any) -> Iterator[tuple[str, Any]]:
    if not dataclasses.is_dataclass(kind):
        for name in kind._fields:
            yield name, kind._field_defaults.get(name, msgspec.NODEFAULT)
        yield from later_fields(kind).items()
        return
    for each in dataclasses.fields(kind):
        if each.default_factory is not dataclasses.MISSING:
            yield each.name, msgspec.field(default_factory=each.default_factory)
        else:
            required = each.default is dataclasses.MISSING
            yield each.name, msgspec.NODEFAULT if required else each.default


def document_type(words: Collection[str] = ()) -> Any:
    """With `words`, it takes only ops whose strings are among them, and shares those strings."""
    # A file has a flat list of nodes, and leaves out `own` where it equals the whole.
    own, parent = ("own", _mirror(PhaseCosts), None), ("parent", Any, None)
    nodes = GenericAlias(tuple, (_struct(Node, own, parent, without=["children"]), ...))
    changed = [("format", Any, None), ("version", Any, None), ("regions", nodes), ("nodes", nodes)]
    if words:
        word: Any = Literal[tuple(words)]
        shared = [(name, word | None if optional else word, d) for name, optional, d in _OP_TEXTS]
        changed.append(("ops", GenericAlias(tuple, (_struct(Op, *shared), ...))))
    return _struct(ProfileData, *changed, without=["total"])


def words_of(ops: Sequence[Any]) -> set[str]:
    return {getattr(op, name) for name, _, _ in _OP_TEXTS for op in ops} - {None}


_OP_TEXTS = [
    (name, hint is not str, default)
    for name, default in _defaults(Op)
    if (hint := get_type_hints(Op)[name]) in (str, str | None)
]
