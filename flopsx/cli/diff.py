"""Show what changed between two saved profiles."""

import argparse
import re

from flopsx.cli.options import at_least
from flopsx.combine.diff import METRICS, UNITS, is_empty
from flopsx.combine.noise import is_noise_of_one_step
from flopsx.facade import Diff, diff, load
from flopsx.reports.diff import changes
from flopsx.reports.formats.console import show, tell
from flopsx.reports.table.columns import COLUMNS
from flopsx.units import growth

# A limit without a metric applies to these. Other times are left out, since their noise is unknown.
_GUARDED = [each for each in METRICS if each == "time" or COLUMNS[each].unit != "seconds"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before")
    add("after")
    add("--by", choices=METRICS, help="what to rank changes by (default: time, if both have it)")
    add(
        "--per",
        choices=UNITS,
        help="the unit of work (default: a step, unless the steps differ in tokens or samples)",
    )
    add("--top", type=at_least(1), default=15, metavar="N", help="rows in a table (default: 15)")
    add(
        "--fail-above",
        type=_threshold,
        action="append",
        default=[],
        metavar="[METRIC=]PERCENT",
        help="exit with 1 if that total, or any, grew by more, as in flops=1%%; a change in "
        "time must also be beyond the noise; may be repeated",
    )


def execute(options: argparse.Namespace) -> int:
    found = diff(load(options.before), load(options.after), by=options.by, per=options.per)
    failures = []
    for chosen, limit in options.fail_above:
        if chosen and found.total.growth(chosen) is None:
            raise ValueError(f"--fail-above needs {chosen}, which these profiles do not both have")
        for metric in [chosen] if chosen else _GUARDED:
            change = _real_growth(found, metric)
            # Rounded, so that growth of exactly the limit does not fail by a float's last digit.
            if round(100 * change, 12) > limit:
                what = changes.name_of(metric, found.per)
                failures.append(f"{what} is over the limit of {limit:g}%: {growth(change)}")
    for path, profile in zip((options.before, options.after), found.profiles, strict=True):
        if options.fail_above and is_empty(profile):
            raise ValueError(f"--fail-above cannot judge {path}: no module or op ran in it")
    show(changes.render(found, options.top))
    for failure in failures:
        tell(failure)
    return 1 if failures else 0


def _real_growth(found: Diff, metric: str) -> float:
    if metric == "time" and found.interval:
        return 0 if found.interval.is_noise else found.interval.growth
    change = found.total.growth(metric) or 0
    before, after = found.profiles
    if metric == "time" and change > 0 and min(before.steps, after.steps) == 1:
        return (
            0 if is_noise_of_one_step((after.wall_seconds or 0) / after.steps, change) else change
        )
    return change


def _threshold(text: str) -> tuple[str | None, float]:
    match = re.fullmatch(rf"(?:({'|'.join(METRICS)})=)?(\d+\.?\d*|\.\d+)%?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"needs a percentage such as 5% or flops=5%, with one of {', '.join(METRICS)}; "
            f"not {text!r}"
        )
    return match[1], float(match[2])
