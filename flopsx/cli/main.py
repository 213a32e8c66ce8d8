"""The entry point of the command line."""

import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    # The user's folder may be on sys.path, with files that shadow modules that flopsx imports.
    path, sys.path = sys.path, sorted(sys.path, key=_is_here)
    try:
        from flopsx.cli import verbs

        options = verbs.parse(arguments)
        if options.verb == "run":  # the other verbs may import the user's code
            return verbs.execute(options)
    finally:
        sys.path = path
    return verbs.execute(options)


def _is_here(folder: str) -> bool:
    return not folder or (os.path.isdir(folder) and os.path.samefile(folder, "."))
