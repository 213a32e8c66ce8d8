"""The report in DeepSpeed's three parts: summary, top modules at each depth, and every module."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flopsx.capture.warning import warn
from flopsx.facade import Profile
from flopsx.integrations.deepspeed.config import Config, OutputFile
from flopsx.integrations.deepspeed.figures import Figures
from flopsx.integrations.deepspeed.summary import StepTimes, rate, summary
from flopsx.integrations.deepspeed.units import (
    DEFAULT_PRECISION,
    duration_to_string,
    macs_to_string,
    params_to_string,
)
from flopsx.reports.summary.remarks import remarks
from flopsx.storage.files import write_atomically
from flopsx.units import printable

_WIDTH = 86
_LOWER_BOUNDS = "Some work could not be counted, so MACs and FLOPS are lower bounds."
_COLUMNS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("params", "params", params_to_string),
    ("MACs", "macs", macs_to_string),
    ("fwd latency", "seconds", duration_to_string),
)


def report(
    profile: Profile,
    root: Figures,
    config: Config,
    engine: Any = None,
    times: StepTimes | None = None,
) -> str:
    lines = [
        _heading("Flops Profiler (flopsx)"),
        f"Profile Summary at step {config.profile_step}:",
        "flops is a count of operations, and FLOPS is that count per second.",
        "",
        *summary(profile, root, engine, times or StepTimes()),
        _heading("Aggregated Profile per GPU"),
        *top_modules_by_depth(root, config.module_depth, config.top_modules),
    ]
    if config.detailed:
        lines += [
            _heading("Detailed Profile per GPU"),
            "A module's figures are for forward, and include those of the modules inside it.",
            *[_LOWER_BOUNDS] * profile.analysis.is_lower_bound,
            "",
            *map(printable, _tree(root, root, "")),
        ]
    notes = remarks(profile)
    if config.recompute_fwd_factor:
        notes.append("recompute_fwd_factor is not applied: recomputation is counted as it runs.")
    for note in map(printable, notes):
        lines += ["", textwrap.fill(note, _WIDTH, break_long_words=False, break_on_hyphens=False)]
    # A job's log is often ASCII, or in a legacy code page.
    return "\n".join([*lines, "-" * _WIDTH]).replace("×", "*")


def top_modules_by_depth(root: Figures, module_depth: int, top_modules: int) -> Iterator[str]:
    yield f"Top {top_modules} modules in terms of params, MACs or fwd latency at each depth:"
    levels = islice(root.levels(), None if module_depth == -1 else module_depth)
    for depth, level in enumerate(levels):
        yield f"depth {depth}:"
        # A shared module's work is split among its callers, but its parameters are not.
        distinct = {id(each if each.module is None else each.module): each for each in level}
        for title, field, spell in _COLUMNS:
            by_type: Counter[str] = Counter()
            for each in distinct.values() if field == "params" else level:
                by_type[each.type] += getattr(each, field)
            top = {kind: spell(value) for kind, value in by_type.most_common(top_modules)}
            yield f"    {title:<11} - {top}"


def deliver(text: str, output_file: OutputFile) -> None:
    """Writes the report to a file, or prints it if there is none or it cannot be written."""
    if output_file:
        try:
            Path(output_file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output_file, text + "\n")
            return
        except (OSError, ValueError) as error:
            name = printable(str(output_file))
            warn(f"the report is printed, since {name} cannot be written: {error}")
    try:
        print(text, flush=True)
    except UnicodeEncodeError:
        print(text.encode("ascii", "backslashreplace").decode(), flush=True)


def _heading(title: str) -> str:
    return "\n" + f" {title} ".center(_WIDTH, "-")


def _share(part: float, whole: float) -> str:
    return f"{round(100 * part / whole, DEFAULT_PRECISION) if whole else 0:g}%"


def _tree(node: Figures, root: Figures, indent: str) -> Iterator[str]:
    opening = f"{indent}({node.label}): {node.type}(" if indent else f"{node.type}("
    items = [
        f"{params_to_string(node.params)} = {_share(node.params, root.params)} Params",
        f"{macs_to_string(node.macs)} = {_share(node.macs, root.macs)} MACs",
        f"{duration_to_string(node.seconds)} = {_share(node.seconds, root.seconds)} latency",
        rate(node.flops, node.seconds),
    ]
    if description := _description(node):
        items.append(description)
    if not node.children:
        yield f"{opening}{', '.join(items)})"
        return
    yield opening
    yield f"{indent}  {', '.join(items)}"
    for child in node.children:
        yield from _tree(child, root, indent + "  ")
    yield f"{indent})"


def _description(node: Figures) -> str:
    try:
        return "" if node.module is None else " ".join(node.module.extra_repr().split())
    except Exception as error:  # the user's code, which may look into a partitioned weight
        return f"extra_repr() raised {type(error).__name__}"
