"""Plan a job from a model's config alone: whether it fits a card, and how fast it goes."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from flopsx import units
from flopsx.cli.options import add_report_options, at_least, checked_view
from flopsx.cli.report import deliver
from flopsx.planning.request import (
    MASTER,
    MIXED,
    OPTIMIZERS,
    QUANTIZATIONS,
    SHARDINGS,
    USUAL_RANK,
    Request,
    check,
    fewest_gpus,
)
from flopsx.reports.formats.console import tell

_Item = TypeVar("_Item")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", help="a model on the Hugging Face Hub, a folder or config.json, or timm/NAME")
    add("--batch", type=at_least(1), metavar="B", help="samples in a micro-batch (default: 1)")
    add("--seq", type=at_least(1), metavar="S", help="tokens in a sequence (default: 128)")
    add("--image-size", type=at_least(1), metavar="N", help="pixels a side (default: the model's)")
    add("--train", action="store_true", help="count the backward pass too")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", *MIXED, MASTER),
        help="the dtype of weights and activations; mixed has float32 weights and computes in "
        "bfloat16, and "
        f"{MASTER} keeps float32 copies and gradient sums (default: the config's, or else float32)",
    )
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add = parser.add_argument_group("the job").add_argument
    add(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, help="add the optimizer's step and state"
    )
    add("--checkpoint", action="store_true", help="recompute each block in the backward pass")
    add(
        "--lora",
        type=at_least(1),
        nargs="?",
        const=USUAL_RANK,
        metavar="RANK",
        help=f"train only adapters on the linear layers (default rank: {USUAL_RANK})",
    )
    add("--accumulate", type=at_least(1), metavar="N", help="micro-batches in a step (default: 1)")
    add("--fused-loss", action="store_true", help="compute the loss without keeping the logits")
    add("--compile", action="store_true", help="fuse ops as torch.compile does")
    add(
        "--quantize",
        type=str.lower,
        nargs="?",
        const=QUANTIZATIONS[0],
        choices=QUANTIZATIONS,
        help="store the linear layers in this format (default: as the config says)",
    )
    add("--new-tokens", type=at_least(1), metavar="N", help="generate N tokens after --seq")
    add = parser.add_argument_group("several GPUs").add_argument
    add(
        "--gpus",
        type=at_least(1),
        metavar="N",
        help="the total number of GPUs (default: as few as the layout needs)",
    )
    add(
        "--shard",
        type=str.lower,
        choices=SHARDINGS,
        help="how data-parallel replicas share the model's state (default: ddp)",
    )
    add("--tp", type=at_least(1), metavar="N", help="tensor parallelism: split each layer")
    add("--pp", type=at_least(1), metavar="N", help="pipeline parallelism: split the blocks")
    add("--ep", type=at_least(1), metavar="N", help="expert parallelism: split the experts")
    add("--cp", type=at_least(1), metavar="N", help="context parallelism: split each sequence")
    add(
        "--sequence-parallel",
        action=argparse.BooleanOptionalAction,
        help=f"with --tp, split the norms and the loss too (default: only with {MASTER})",
    )
    add("--search", action="store_true", help="list the layouts that fit, fastest first")
    add("--global-batch", type=at_least(1), metavar="N", help="samples in a step, on all GPUs")
    add_report_options(parser)


def execute(options: argparse.Namespace) -> int:
    values = {key: vars(options).get(key) for key in Request._fields}
    given = {key: each for key, each in values.items() if each is not None and each is not False}
    request = Request(**given | {"sequence_parallel": options.sequence_parallel})
    request = request._replace(gpus=options.gpus or fewest_gpus(request))
    if options.search:
        _check_search(options)
    else:
        check(request)
        request = _with_global_batch(request, options)
    view = checked_view(options)
    with _stage("importing torch"):
        from flopsx.planning.planner import plan, runner_for
        from flopsx.planning.search import search

    # The peaks are applied here, and `deliver` must not measure them a second time.
    peaks, options.peaks = options.peaks, None
    if options.search:
        runner = runner_for(request, _stage)
        profile = search(runner, request, set(given), options.global_batch, peaks, _tracked)
    else:
        profile = plan(request, peaks, _stage)
    deliver(profile, options, view, always_show=True)
    return 0


def _check_search(options: argparse.Namespace) -> None:
    needed = {"--gpus N": options.gpus, "--global-batch N": options.global_batch}
    needed["--peaks CARD"] = options.peaks != "measure" and options.peaks
    if missing := [name for name, value in needed.items() if not value]:
        raise ValueError(f"--search needs {' and '.join(missing)}")
    if options.new_tokens:
        raise ValueError("--search applies to training, and --new-tokens plans generation")


def _with_global_batch(request: Request, options: argparse.Namespace) -> Request:
    if not options.global_batch:
        return request
    if not request.train:
        raise ValueError("--global-batch applies to training: add --train")
    passes, rest = divmod(options.global_batch, each := request.layout.dp * request.batch)
    if rest or options.accumulate not in (None, passes):
        times = f"{options.accumulate} times" if options.accumulate else "a multiple of"
        raise ValueError(
            f"--global-batch {options.global_batch} is not {times} the {each:,} samples that the "
            "replicas take at once"
        )
    check(request := request._replace(accumulate=passes))
    return request


def _tracked(items: Sequence[_Item], doing: str) -> Iterable[_Item]:
    """Shows a progress bar on a terminal, or a line in a log."""
    if not sys.stderr.isatty():
        tell(doing)
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, doing, console=Console(stderr=True), transient=True)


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
