"""Prints reports and messages for the command line."""

import io
import sys
from typing import TextIO

from flopsx import units

REFUSED = 2


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # its encoding may lack a character of the report
        stream.reconfigure(errors="backslashreplace")
    print(text, file=stream, flush=True)


def tell(message: str) -> None:
    print(f"flopsx: {units.printable(message)}", file=sys.stderr, flush=True)


def complain(error: Exception) -> int:
    """Prints the error to stderr, and returns the exit status for it."""
    if isinstance(error, OSError) and error.filename is not None:
        tell(f"{error.filename}: {error.strerror}")
    else:
        tell(str(error))
    return REFUSED
