"""Converts the JSON values of a saved profile, and names the place of any that is not valid."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from itertools import chain
from typing import Any

import msgspec

from flopsx.result.tables import Columns
from flopsx.storage.document import Layout

# Far beyond any real figure, and close enough to 1 that sums and ratios of figures stay finite.
_SMALLEST, _LARGEST = 1e-60, 1e60
_WANTED = {
    "int": "a whole number, 0 or more",
    "float": "a number, 0 or more",
    "str": "a string",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}


class DamageError(Exception):
    """The file is a flopsx profile with a bad value. The message starts with that value's path."""


def convert(value: Any, kind: Any, path: str) -> Any:
    """`value` as an instance of `kind`."""
    try:
        converted = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise DamageError(_reworded(str(error), value, path)) from None
    except UnicodeEncodeError:
        raise DamageError(f"{path} has text that is not valid Unicode") from None
    _check_range(converted, path)
    return converted


def convert_table(table: Any, layout: Layout, key: str) -> Columns:
    """Every column of the layout. One that the file leaves out is filled with its default."""
    if not isinstance(table, dict) or not all(type(table.get(n, [])) is list for n in layout):
        raise DamageError(f"{key} must be an object with a list for each column")
    length, columns = max(len(table.get(name, ())) for name in layout), {}
    for name, (kind, default) in layout.items():
        if name not in table and (default is not MISSING or not length):
            columns[name] = (default,) * length
        elif len(table.get(name, ())) < length:
            raise DamageError(f"{key}[{len(table.get(name, ()))}].{name} is missing")
        else:
            try:
                columns[name] = convert(table[name], tuple[kind, ...], "")  # type: ignore[valid-type]
            except DamageError as error:
                row, rest = re.findall(r"(\[\d+\]|)(.*)", str(error), re.DOTALL)[0]
                raise DamageError(f"{key}{row}.{name}{rest}") from None
    return columns


def _reworded(complaint: str, value: Any, path: str) -> str:
    """Turns msgspec's "Expected `int`, got `str` - at `$[1].macs`" into a sentence."""
    problem, _, place = complaint.partition(" - at `$")
    place = place.rstrip("`")
    if missing := re.search(r"missing required field `(\w+)`", problem):
        return f"{path}{place}.{missing[1]} is missing"
    expected = re.match(r"Expected `(\w+)[^`]*`(?: of length (\d+))?", problem)
    if not expected or expected[1] not in _WANTED:
        return f"{path}{place}: {problem}"
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", place.partition("[...]")[0]):
        value = value[key or int(index)]
    wanted = _WANTED[expected[1]] + (f" of {expected[2]}" if expected[2] else "")
    return f"{path}{place} must be {wanted}, not {reprlib.repr(value)}"


def _check_range(value: Any, path: str) -> None:
    """msgspec can neither bound an integer past 64 bits, nor refuse a tiny number but allow 0."""
    if isinstance(value, int | float):
        if value and not _SMALLEST < value < _LARGEST:
            wanted = _WANTED[type(value).__name__]
            raise DamageError(f"{path} must be {wanted}, not {reprlib.repr(value)}")
    elif is_dataclass(value):
        for each in fields(value):
            _check_range(getattr(value, each.name), f"{path}.{each.name}")
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_range(item, f"{path}.{key}")
    elif isinstance(value, tuple) and not _is_in_range(value):
        for index, item in enumerate(value):
            _check_range(item, f"{path}[{index}]")


def _is_in_range(values: Sequence[Any]) -> bool:
    """A quick test of a whole column. False means that its values must be checked one by one."""
    known = list(filter(None, values))
    kinds = set(map(type, known))
    if kinds == {tuple}:
        return _is_in_range(list(chain.from_iterable(known)))
    return kinds <= {str} or (
        kinds <= {int, float} and _SMALLEST < min(known) <= max(known) < _LARGEST
    )
