"""Plan a job from a model's config alone: whether it fits a card, and how fast it goes."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from flopsx import units
from flopsx.cli.options import add_report_options, at_least, checked_view
from flopsx.cli.report import deliver
from flopsx.planning.request import MIXED, OPTIMIZERS, USUAL_RANK, Request, check
from flopsx.reports.formats.console import tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", help="a model on the Hugging Face Hub, a folder or config.json, or timm/NAME")
    add("--batch", type=at_least(1), default=1, metavar="B", help="samples on one GPU (default: 1)")
    add("--seq", type=at_least(1), metavar="S", help="tokens in a sequence (default: 128)")
    add("--image-size", type=at_least(1), metavar="N", help="pixels a side (default: the model's)")
    add("--train", action="store_true", help="count the backward pass too")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", *MIXED),
        help="of weights and activations; mixed has float32 weights and computes in bfloat16 "
        "(default: the config's, or else float32)",
    )
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add = parser.add_argument_group("the job").add_argument
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, help="add its step and its state")
    add("--checkpoint", action="store_true", help="recompute each block in the backward pass")
    add(
        "--lora",
        type=at_least(1),
        nargs="?",
        const=USUAL_RANK,
        metavar="RANK",
        help=f"train only adapters on the linear layers (default rank: {USUAL_RANK})",
    )
    add("--gpus", type=at_least(1), default=1, metavar="N", help="train on this many (default: 1)")
    add("--shard", type=str.lower, choices=("ddp", "fsdp"), help="over the GPUs (default: ddp)")
    add("--new-tokens", type=at_least(1), metavar="N", help="generate N tokens after --seq")
    add_report_options(parser)


def execute(options: argparse.Namespace) -> int:
    request = Request(**{key: vars(options)[key] for key in Request._fields if key in options})
    check(request)
    view = checked_view(options)
    with _stage("importing torch"):
        from flopsx.planning.planner import plan

    # `plan` applies the peaks, and `deliver` must not measure them a second time.
    peaks, options.peaks = options.peaks, None
    deliver(plan(request, peaks, _stage), options, view, always_show=True)
    return 0


@contextlib.contextmanager
def _stage(doing: str) -> Iterator[None]:
    """Shows a slow stage: a spinner and a clock on a terminal, or a line in a log."""
    if not sys.stderr.isatty():
        tell(doing)
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        progress.add_task(units.printable(doing), total=None)
        yield
