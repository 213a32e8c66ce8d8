"""Turns dataclasses and named tuples into JSON values."""

import dataclasses
from collections.abc import Collection
from functools import cache
from typing import Any

from flopsx.result.cost import Cost
from flopsx.result.metrics import METRICS
from flopsx.result.op import Op
from flopsx.result.tuples import all_fields


def to_json(value: Any, without: Collection[str] = ()) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) in (tuple, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    names, optional = field_names(value.__class__), _optional(value.__class__)
    record = {name: to_json(getattr(value, name)) for name in names if name not in without}
    for name in optional:
        if record[name] is None:
            del record[name]
    return record


@cache
def _optional(kind: Any) -> tuple[str, ...]:
    """Few profiles have the later metrics, which as nulls would be a third of a file."""
    names = field_names(kind) if kind in (Cost, Op) else ()
    later = names[names.index("device_seconds") + 1 :] if names else ()
    return tuple(name for name in later if METRICS[name].known == "measured")


def is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@cache
def field_names(kind: Any) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(each.name for each in dataclasses.fields(kind))
    return all_fields(kind)
