"""Combine the profiles of a distributed job's ranks."""

import argparse
import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Sequence

from flopsx.cli.options import add_report_options, checked_view
from flopsx.cli.report import deliver
from flopsx.facade import merge
from flopsx.reports.formats.console import tell

# Where a progress bar cannot be drawn, as in a log, a line is printed after this many files.
_FILES_A_LINE = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profiles", nargs="+", help="a file for each rank, such as p.rank*.json")
    parser.add_argument("--partial", action="store_true", help="go on if some ranks are missing")
    add_report_options(parser)


def execute(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    paths = options.profiles
    for path in paths:
        os.stat(path)
    view = checked_view(options, paths)
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        # Merging makes millions of tuples and no cycles. Collecting would add a third to its time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(0)
        tracked: Iterable[str] = _logged(paths)
        if console.is_terminal:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            bar = stack.enter_context(Progress(*columns, console=console, transient=True))
            tracked = bar.track(paths, description="merging")
        profile = merge(tracked, partial=options.partial)
    deliver(profile, options, view)
    return 0


def _logged(paths: Sequence[str]) -> Iterator[str]:
    for done, path in enumerate(paths, 1):
        yield path
        if done % _FILES_A_LINE == 0:
            tell(f"merged {done:,} of {len(paths):,} files")
