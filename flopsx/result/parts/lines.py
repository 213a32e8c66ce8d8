"""Lines of the program's source. A profile has their files and numbers, and never their text."""

from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple, Protocol

from flopsx.result.grouping import grouped
from flopsx.units import block_pattern, source_line

_AMOUNTS = attrgetter("seconds", "syncs")


class Line(NamedTuple):
    """The time that one line spent outside ops in one module, and its reads of a tensor's value.

    The line is the innermost outside torch and the standard library. If it is another library's,
    `caller_file` and `caller_line` are the user's own line that led there. `in_loader` says that
    the line waited for a DataLoader, or that one called it.
    """

    file: str
    line: int
    function: str
    module: str | None
    seconds: float
    syncs: int
    caller_file: str | None = None
    caller_line: int | None = None
    in_loader: bool = False


class OpLine(NamedTuple):
    """The line of an op's largest calls. In `module`, a * stands for the numbers of blocks."""

    op: str
    module: str | None
    phase: str
    file: str
    line: int
    caller_file: str | None = None
    caller_line: int | None = None


class Located(Protocol):
    @property
    def file(self) -> str | None: ...
    @property
    def line(self) -> int | None: ...
    @property
    def caller_file(self) -> str | None: ...
    @property
    def caller_line(self) -> int | None: ...


def summed_lines(lines: Iterable[Line]) -> tuple[Line, ...]:
    """Joins the rows of one line and module, and puts the slowest first."""
    rows = _joined(lines, lambda each: each._replace(seconds=0.0, syncs=0))
    return tuple(each for each in rows if each.seconds or each.syncs)


def by_line(lines: Iterable[Line]) -> list[Line]:
    """Joins the rows of each line, and names the module that has most of it."""
    return _joined(lines, lambda each: each._replace(module=None, seconds=0.0, syncs=0))


def _joined(lines: Iterable[Line], key: Callable[[Line], Hashable]) -> list[Line]:
    joined = []
    for rows in grouped(lines, key).values():
        most = max(rows, key=_AMOUNTS)
        if rows[1:]:
            is_spread = any(each.module != most.module for each in rows)
            most = most._replace(
                module=block_pattern(most.module) if is_spread else most.module,
                seconds=sum(each.seconds for each in rows),
                syncs=sum(each.syncs for each in rows),
            )
        joined.append(most if most.seconds >= 0 else most._replace(seconds=0.0))
    return sorted(joined, key=_AMOUNTS, reverse=True)


def describe_line(place: Located | None) -> str:
    """Returns " at data.py:7", with the user's own line after a library's, or else nothing."""
    if place is None or place.file is None:
        return ""
    caller = place.caller_file and f" (from {source_line(place.caller_file, place.caller_line)})"
    return f" at {source_line(place.file, place.line)}{caller or ''}"
