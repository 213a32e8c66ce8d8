"""Converts the JSON values of a saved profile, and names the place of any that is not valid."""

import contextlib
import json
import re
import reprlib
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from flopsx.result.tables import Columns
from flopsx.storage.document import Layout

# The text and the values of each column that was read last, by table and name. The ranks of a job
# have most columns in common, and `merge()` spends most of its time on those that it must parse.
SeenColumns = dict[tuple[str, str], tuple[msgspec.Raw, Sequence[Any]]]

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


def parse_json(text: bytes) -> Any:
    """Parses what msgspec refuses too: UTF-16, a byte order mark, a lone surrogate or NaN."""
    return json.loads(text, parse_float=_number, parse_constant=str)


def _number(text: str) -> float:
    """Some JSON tools rewrite 1000 as 1e3, which is harmless while a float holds it exactly."""
    value = float(text)
    return int(value) if value.is_integer() and value < 2**53 else value


def convert(value: Any, kind: Any, path: str) -> Any:
    """A parsed JSON value, or the unparsed text of one, as an instance of `kind`."""
    is_text = isinstance(value, msgspec.Raw)
    try:
        result = msgspec.json.decode(value, type=kind) if is_text else msgspec.convert(value, kind)
    except msgspec.DecodeError as error:
        if is_text:  # the value may only be unusual, such as 1e3 for a count
            with contextlib.suppress(ValueError):
                return convert(parse_json(bytes(value)), kind, path)
            raise DamageError(f"{path} cannot be read: {error}") from None
        raise DamageError(_reworded(str(error), value, path)) from None
    except UnicodeError:
        # msgspec cannot say where a misplaced lone surrogate is, but can for any other text.
        if not is_text and "\\ud" in (text := json.dumps(value)):
            convert(json.loads(text.replace("\\ud", "\\u0")), kind, path)
        raise DamageError(f"{path} has text that is not valid Unicode") from None
    _check_range(result, path)
    return result


def convert_table(table: Any, layout: Layout, key: str, seen: SeenColumns) -> Columns:
    """Every column of the layout. A column that the file leaves out is filled with its default."""
    if not isinstance(table, dict):
        raise DamageError(f"{key} must be an object with a list for each column")
    columns = {}
    for name in filter(table.__contains__, layout):
        given, (last, converted) = table[name], seen.get((key, name), (MISSING, ()))
        if given != last:
            converted = _convert_column(given, layout[name][0], key, name)
            if isinstance(given, msgspec.Raw):  # lists would not do, since [1] == [True]
                seen[key, name] = (given.copy(), converted)
        columns[name] = converted
    length = max(map(len, columns.values()), default=0)
    filled = lru_cache(typed=True)(lambda default: (default,) * length)
    for name, (_, default) in layout.items():
        if len(columns.setdefault(name, () if default is MISSING else filled(default))) < length:
            raise DamageError(f"{key}[{len(columns[name])}].{name} is missing")
    return columns


def _convert_column(values: Any, kind: Any, key: str, name: str) -> Any:
    try:
        return convert(values, tuple[kind, ...], "")
    except DamageError as error:
        row, rest = re.findall(r"(\[\d+\]|)(.*)", str(error), re.DOTALL)[0]
        raise DamageError(f"{key}{row}.{name}{rest}") from None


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
    """Checks what msgspec cannot: a bound past 64 bits, and one that allows 0 but not 1e-300."""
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
    """Checks a whole column quickly. False means that its values must be checked one by one."""
    known = list(filter(None, values))
    kinds = set(map(type, known))
    if kinds == {tuple}:
        return _is_in_range(list(chain.from_iterable(known)))
    return kinds <= {str} or (
        kinds <= {int, float} and _SMALLEST < min(known) <= max(known) < _LARGEST
    )
