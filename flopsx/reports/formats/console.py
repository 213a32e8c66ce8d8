"""What the verbs print."""

import sys
from typing import TextIO

from flopsx import units

REFUSED = 2

# For a stream that cannot encode these, such as a log under the C locale.
_PLAIN = str.maketrans("×│├└…", "x|+`~")


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except UnicodeEncodeError:
        plain = text.translate(_PLAIN).encode("ascii", "backslashreplace").decode()
        print(plain, file=stream, flush=True)


def tell(message: str) -> None:
    show(f"flopsx: {units.printable(message)}", sys.stderr)


def complain(error: Exception) -> int:
    """Says what was wrong, and returns the exit status for it."""
    if isinstance(error, OSError) and error.filename is not None:
        tell(f"{error.filename}: {error.strerror}")
    else:
        tell(str(error))
    return REFUSED
