"""The options that several subcommands share."""

import argparse
import os
from collections.abc import Callable, Sequence

from flopsx.hardware.cards import override
from flopsx.reports.formats.files import REPORTS, renderer_for
from flopsx.reports.table.basis import BASES
from flopsx.reports.table.columns import COLUMNS, SORT_KEYS
from flopsx.reports.table.view import GROUPINGS, View
from flopsx.result.cost import PHASES
from flopsx.storage.files import check_writable


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the report").add_argument
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help=f"write the profile (.json) or a report ({', '.join(REPORTS)}); may be repeated",
    )
    add("--by", choices=GROUPINGS, default="tree", help="what a row stands for (default: tree)")
    add("--per", choices=BASES, help="one step of one rank, or the sum of all (default: step)")
    add("--depth", type=at_least(0), metavar="N", help="levels of modules to show below the model")
    add("--sort", choices=SORT_KEYS, help="the order of rows")
    add(
        "--columns",
        action="append",
        metavar="A,B",
        help=f"the table's columns, of: {', '.join(COLUMNS)}",
    )
    add("--phase", choices=PHASES, action="append", help="show this phase; may be given twice")
    add("--filter", metavar="NAME", help="only names that contain this, or match it as a glob")
    add("--all", action="store_true", help="hide no small rows, and fold no repeated blocks")
    add(
        "--peaks",
        help='"measure", a card\'s name or part of it, or rates such as '
        '"bf16=989T,bandwidth=3.35T,memory=80GiB"',
    )


def checked_view(options: argparse.Namespace, inputs: Sequence[str] = ()) -> View:
    """Refuses bad report options now, rather than after the work. `inputs` are not to be lost."""
    for path in options.output:
        if not renderer_for(path) and not path.lower().endswith(".json"):
            raise ValueError(f"{path}: an output's name must end in .json, {', '.join(REPORTS)}")
        check_writable(path)
        if os.path.exists(path) and any(os.path.samefile(path, each) for each in inputs):
            raise ValueError(f"{path} is an input, and would be overwritten")
    if options.peaks not in (None, "measure"):
        override(None, options.peaks)
    phases = tuple(dict.fromkeys(options.phase)) if options.phase else None
    if options.by == "tree" and len(phases or ()) > 2:
        raise ValueError("the tree has room for two phases: give fewer, or use --by module")
    least = 0 if options.all else None
    order = (options.by, options.depth, options.sort, options.filter)
    return View(*order, least, not options.all, phases, options.columns, options.per)
