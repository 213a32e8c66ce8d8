"""Warnings that cannot end the user's job."""

import sys
import warnings
from collections.abc import Iterator

from flopsx.result.caveat import Caveat
from flopsx.units import printable


def warn(*lines: str) -> None:
    """Warn, without raising where warnings are errors. Control codes in the lines are escaped."""
    try:
        warnings.warn(as_message(*lines), RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        print(f"RuntimeWarning: {warning}", file=sys.stderr)


def as_message(*lines: str) -> str:
    return "flopsx: " + "\n".join(map(printable, lines))


class Problems:
    """An ordered set of caveats."""

    def __init__(self) -> None:
        self._found: dict[Caveat, None] = {}

    def add(self, caveat: Caveat) -> None:
        self._found[caveat] = None

    def warn_once(self, caveat: Caveat) -> None:
        if caveat not in self._found:
            self.add(caveat)
            warn(caveat.text)

    def __iter__(self) -> Iterator[Caveat]:
        return iter(list(self._found))
