"""Combine the profiles of a distributed job's ranks."""

import argparse
import os
from collections.abc import Iterator, Sequence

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
    if console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            profile = merge(bar.track(paths, description="merging"), partial=options.partial)
    else:
        profile = merge(_logged(paths), partial=options.partial)
    deliver(profile, options, view)
    return 0


def _logged(paths: Sequence[str]) -> Iterator[str]:
    for done, path in enumerate(paths, 1):
        yield path
        if done % _FILES_A_LINE == 0:
            tell(f"merged {done:,} of {len(paths):,} files")
