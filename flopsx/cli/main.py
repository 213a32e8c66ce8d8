"""The entry point of the command line."""

import sys
from collections.abc import Sequence

from flopsx.launch.imports import library_path


def main(arguments: Sequence[str] | None = None) -> int:
    # The user's folder may be on sys.path, with files that shadow modules that flopsx imports.
    path, sys.path = sys.path, library_path()
    try:
        from flopsx.cli import verbs

        options = verbs.parse(arguments)
    finally:
        sys.path = path
    return verbs.execute(options)
