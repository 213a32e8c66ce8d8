"""Numbers and names as reports show them."""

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
    """Three digits and a decimal prefix: 124_439_808 is "124M"."""
    if value is None:
        return "n/a"
    if value < 999.5:
        return f"{value:.0f}"
    for prefix in _PREFIXES:
        if value < 999.5:
            return _three_digits(value) + prefix
        value /= 1000
    return f"{value * 1000 ** len(_PREFIXES):.0e}"


def duration(seconds: float | None) -> str:
    """0.01234 is "12.3ms"."""
    if seconds is None:
        return "n/a"
    if seconds == 0:
        return "0"
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1), ("min", 60)):
        if seconds / size < (99.95 if unit == "min" else 999.5):
            value = seconds / size
            return (f"{value:.0f}" if unit == "min" else _three_digits(value)) + unit
    return _three_digits(seconds / 3600) + "h"


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(name: str) -> str:
    """Names come from the user's program, and must not reach a terminal as control codes."""
    if name.isprintable():
        return name
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def describe_bytes(size: float) -> str:
    """81_234_567 is "81.2 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} EB"


def describe_shapes(shapes: Sequence[Sequence[int]]) -> str:
    """((4, 8), (8, 16)) is "[4×8] [8×16]"."""
    return " ".join(f"[{'×'.join(map(str, shape))}]" for shape in shapes)


def block_pattern(module: str | None) -> str | None:
    """A module's name with a * in place of each block's number."""
    return module and re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def where(module: str | None) -> str:
    return "outside any module" if module is None else f"in {module or 'the top module'}"


def excerpt(items: Sequence[_Item], describe: Callable[[_Item], str], attribute: str) -> list[str]:
    """Describes the first few items, and names the profile's attribute that has the rest."""
    lines = list(map(describe, items[:_MOST_NAMED]))
    if len(items) > _MOST_NAMED:
        lines.append(f"and {len(items) - _MOST_NAMED} more in profile.{attribute}")
    return lines
