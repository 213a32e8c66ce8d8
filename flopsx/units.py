"""Formats the numbers and names that reports show.

reports/formats/page/units.js repeats the formats that the HTML page needs.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_MOST_NAMED = 10
_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")


def _three_digits(value: float) -> str:
    return (
        f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    )


def count(value: float | None) -> str:
    """Formats a count with three digits and a decimal prefix: 124_439_808 is "124M"."""
    if value is None:
        return "n/a"
    if value < 999.5:
        return f"{value:.0f}"
    for prefix in _PREFIXES:
        if value < 999.5:
            return _three_digits(value) + prefix
        value /= 1000
    return f"{value * 1000 ** len(_PREFIXES):.0e}"


def calls(value: float) -> str:
    """Formats a number of calls, which in one step may be a fraction."""
    return f"{value:.2g}" if value % 1 and value < 10 else count(value)


def duration(seconds: float | None) -> str:
    """Formats a time for a table: 0.01234 is "12.3ms"."""
    if seconds is None:
        return "n/a"
    if seconds == 0:
        return "0"
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1), ("min", 60)):
        if seconds / size < (99.95 if unit == "min" else 999.5):
            value = seconds / size
            return (f"{value:.0f}" if unit == "min" else _three_digits(value)) + unit
    return _three_digits(seconds / 3600) + "h"


def describe_seconds(seconds: float) -> str:
    """Formats a time for a sentence: 0.01234 is "12.3 ms"."""
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:,.{0 if seconds / size >= 100 else 1}f} {unit}"


def short_rate(rate: float) -> str:
    """Formats a rate with three digits: 12_345.6 is "12.3k", and 0.25 is "0.25"."""
    return f"{rate:.3g}" if rate < 100 else count(rate)


def full_rate(rate: float) -> str:
    """Formats a rate without a prefix: 12_345.6 is "12,346", and 0.25 is "0.25"."""
    return f"{rate:,.0f}" if rate >= 99.95 else f"{rate:.3g}"


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def growth(change: float | None) -> str:
    """Formats a relative change: 0.25 is "+25.0%", 11 is "×12", and no change is blank."""
    if not change:
        return ""
    if math.isinf(change):
        return "new"
    return f"{change:+.1%}" if change < 9 else f"×{count(1 + change)}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(name: str) -> str:
    """Escapes control codes, which a name from the user's program could send to a terminal."""
    if name.isprintable():
        return name
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def describe_bytes(size: float) -> str:
    """Formats a size for a sentence: 81_234_567 is "81.2 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} EB"


def describe_shapes(shapes: Sequence[Sequence[int]]) -> str:
    """Formats tensor shapes: ((4, 8), (8, 16)) is "[4×8] [8×16]"."""
    return " ".join(f"[{'×'.join(map(str, shape))}]" for shape in shapes)


def block_pattern(module: str | None) -> str | None:
    """Returns a module's name with a * for each block's number: "h.3.mlp" is "h.*.mlp"."""
    return module and re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def where(module: str | None) -> str:
    """Words a module's place. A name that begins with a number would mean nothing by itself."""
    if not module:
        return "outside any module" if module is None else "in the top module"
    first = module.partition(".")[0]
    if first == "*":
        return "in the numbered layers" if set(module) <= set("*.") else f"in the layers {module}"
    return f"in layer {module}" if first.isdecimal() else f"in {module}"


def source_line(file: str, line: int | None) -> str:
    """Shortens a library's file to its path in its package, and the user's own to its name."""
    _, is_library, inner = file.rpartition("-packages/")
    if is_library or not file.startswith("/"):
        return f"{inner}:{line}"
    return f"{'/'.join(file.split('/')[-1 - file.endswith('/__init__.py') :])}:{line}"


def excerpt(items: Sequence[_Item], describe: Callable[[_Item], str], attribute: str) -> list[str]:
    """Describes the first few items, and names the profile's attribute that has the rest."""
    lines = list(map(describe, items[:_MOST_NAMED]))
    if len(items) > _MOST_NAMED:
        lines.append(f"and {len(items) - _MOST_NAMED} more in profile.{attribute}")
    return lines


def join_words(words: Sequence[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
