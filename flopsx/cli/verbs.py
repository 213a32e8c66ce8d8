"""Reads the command line and hands it to a verb.

A verb is a module with a one-line docstring, `add_arguments(parser)` and `execute(options)`, which
returns the exit status. None imports torch until it is executed.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import flopsx
from flopsx import units
from flopsx.cli import diff, merge, model, report, run
from flopsx.reports.formats.console import REFUSED, complain
from flopsx.toolchain.compiler import BuildError

_VERBS = {"run": run, "report": report, "diff": diff, "merge": merge, "model": model}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(units.printable(message))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser("flopsx", description=flopsx.__doc__)
    parser.add_argument("--version", action="version", version=f"flopsx {flopsx.__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, verb in _VERBS.items():
        summary = verb.__doc__
        verb.add_arguments(
            verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser.parse_args(arguments)


def execute(options: argparse.Namespace) -> int:
    try:
        status: int = _VERBS[options.verb].execute(options)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ValueError) as error:
        return complain(error)
    except BuildError as error:
        print(error, file=sys.stderr)  # the compiler's output has several lines
        return REFUSED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
