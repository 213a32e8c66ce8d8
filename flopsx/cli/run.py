"""Run a Python program, and profile its models."""

import argparse
import contextlib
import os
import sys
import threading
from dataclasses import fields
from typing import Any, get_args

from flopsx.cli.options import add_report_options, at_least, checked_view
from flopsx.launch.imports import library_path
from flopsx.launch.program import run_program
from flopsx.launch.run import ProfiledRun
from flopsx.options import Every, Options
from flopsx.reports.formats.console import complain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "flopsx run [options] (script.py | -m module) [its arguments]"
    add = parser.add_argument
    for option in (each for each in fields(Options) if "help" in each.metadata):
        how: dict[str, Any] = {"action": "store_true"}
        if option.type == Every:
            how = {"type": _every, "metavar": "N|auto"}
        elif choices := get_args(option.type):
            how = {"choices": choices}
        elif "least" in option.metadata:
            how = {"type": at_least(option.metadata["least"]), "metavar": "N"}
        text = option.metadata["help"].replace("%", "%%")
        add(f"--{option.name}", default=option.default, help=text, **how)
    add("--steps", type=at_least(1), metavar="N", help="observe N steps, then let the program be")
    add(
        "--step-on",
        choices=("auto", "optimizer", "model"),
        default="auto",
        help="what makes a step (default: the optimizer if there is one, or else a model's call)",
    )
    add(
        "--save-every",
        type=_seconds,
        metavar="SECONDS",
        help="write the files anew so often while the program runs; SIGUSR1 does it at any time",
    )
    add("-q", "--quiet", action="store_true", help="do not print the report")
    add(
        "-m", dest="is_module", action="store_true", help="the program is a module, as in python -m"
    )
    add("program", nargs=argparse.REMAINDER, help="a script, folder or module, and its arguments")
    add_report_options(parser)


def _every(text: str) -> Every:
    return "auto" if text == "auto" else at_least(1)(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) <= threading.TIMEOUT_MAX:
            return seconds
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def execute(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    path, sys.path = sys.path, library_path()
    try:
        if not program:
            raise ValueError("run needs a script, or -m and a module")
        if options.save_every and not options.output:
            raise ValueError("--save-every needs a file to write: give one with -o")
        if not options.is_module:
            os.stat(program[0])
        view = checked_view(options, [] if options.is_module else program[:1])
    except (OSError, ValueError) as error:
        return complain(error)
    finally:
        sys.path = path
    run = ProfiledRun(options, view)
    run.arm()
    try:
        run_program(program[0], program[1:], options.is_module)
    except KeyboardInterrupt:
        run.end()  # at exit, our imports would make Python forget to die of the signal
        raise
    except RuntimeError:
        run.note_error()
        raise
    return 0
