"""Run a script or any command, and profile the models in all of its processes."""

import argparse
import contextlib
import os
import threading
from dataclasses import fields
from typing import Any, get_args

from flopsx.cli.options import add_report_options, at_least, checked_view
from flopsx.launch.command import arguments_for, exit_as
from flopsx.launch.handover import Settings
from flopsx.launch.launcher import Launcher, Outputs
from flopsx.options import Every, Options, StepOn
from flopsx.reports.formats.files import is_timeline_path

_TIMELINE_STEPS = 3  # kept by default if an output is a timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "flopsx run [options] (script.py | -m module | command) [its arguments]"
    add = parser.add_argument
    for option in (each for each in fields(Options) if "help" in each.metadata):
        how: dict[str, Any] = {"action": "store_true"}
        if option.name == "lines":
            how = {"action": argparse.BooleanOptionalAction, "default": True}
        elif option.type == Every:
            how = {"type": _every, "metavar": "N|auto"}
        elif option.name == "hang_after":
            how = {"type": _seconds, "metavar": "SECONDS"}
        elif choices := get_args(option.type):
            how = {"choices": choices}
        elif "least" in option.metadata:
            how = {"type": at_least(option.metadata["least"]), "metavar": "N"}
        text = option.metadata["help"].replace("%", "%%")
        how.setdefault("default", option.default)
        add(f"--{option.name.replace('_', '-')}", help=text, **how)
    add(
        "--steps",
        type=at_least(1),
        metavar="N",
        help="profile N steps, then let the program run on unprofiled",
    )
    add(
        "--step-on",
        choices=get_args(StepOn),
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
    add("program", nargs=argparse.REMAINDER, help="a script or a command, with arguments")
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
    if not program:
        raise ValueError("run needs a script, a command, or -m and a module")
    if options.save_every and not options.output:
        raise ValueError("--save-every needs a file to write: give one with -o")
    arguments = arguments_for(program, options.is_module)
    view = checked_view(options, [each for each in program[:1] if os.path.exists(each)])
    given = {name: each for name, each in vars(options).items() if name in Options.__annotations__}
    given["timeline"] = options.timeline or _TIMELINE_STEPS * any(
        map(is_timeline_path, options.output)
    )
    Options(**given)  # refuses a bad value before the program starts
    settings = Settings(given, options.steps, options.step_on, options.save_every)
    paths = [os.path.abspath(path) for path in options.output]
    outputs = Outputs(paths, view, options.peaks, options.quiet)
    return exit_as(Launcher(settings, outputs).run(arguments))
