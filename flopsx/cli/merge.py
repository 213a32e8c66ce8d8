"""Combine the profiles of a distributed job's ranks."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from flopsx.cli.options import add_report_options, checked_view
from flopsx.cli.report import deliver
from flopsx.facade import merge
from flopsx.garbage import gc_paused
from flopsx.reports.formats.console import tell
from flopsx.reports.formats.progress import bar

# Where a progress bar cannot be drawn, as in a log, a line is printed after this many files.
_FILES_A_LINE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profiles", nargs="+", help="a file for each rank, such as p.rank*.json")
    parser.add_argument("--partial", action="store_true", help="go on if some ranks are missing")
    add_report_options(parser)


def execute(options: argparse.Namespace) -> int:
    paths = options.profiles
    for path in paths:
        os.stat(path)
    view = checked_view(options, paths)
    with contextlib.ExitStack() as stack:
        stack.enter_context(gc_paused())
        tracked: Iterable[str] = _logged(paths)
        if sys.stderr.isatty():
            tracked = _drawn(paths, stack.enter_context(bar("merging", len(paths))))
        profile = merge(tracked, partial=options.partial)
    deliver(profile, options, view)
    return 0


def _drawn(paths: Sequence[str], advance: Callable[[float], None]) -> Iterator[str]:
    for done, path in enumerate(paths, 1):
        yield path
        advance(done / len(paths))


def _logged(paths: Sequence[str]) -> Iterator[str]:
    for done, path in enumerate(paths, 1):
        yield path
        if done % _FILES_A_LINE == 0:
            tell(f"merged {done:,} of {len(paths):,} files")
