"""Puts a profile's tables on their basis: one step of one rank, or the totals."""

from dataclasses import replace
from typing import Any, TypeVar

from flopsx import units
from flopsx.analysis.roofline import Roofline
from flopsx.analysis.summary import Analyzed
from flopsx.result.metrics import METRICS
from flopsx.result.node import Node
from flopsx.result.profile import ProfileData, rank_count
from flopsx.result.tables import node_table, nodes_in

BASES = ("step", "total")

_Row = TypeVar("_Row", bound=Any)


def on_basis(profile: Analyzed, per: str | None) -> Analyzed:
    """Returns the profile whose figures the tables show. Only tables may read it.

    One step leaves out the extra time of a warm-up, and a trace's backlog. Memory is not a sum, so
    it stays as it is.
    """
    analysis = profile.analysis
    steady, count = analysis.steady or profile, max(1, profile.steps) * _gpus(profile)
    if per == "total" or (count == 1 and steady is profile):
        return profile
    total, *regions = _nodes(count, steady.total, *steady.regions)
    shown = replace(
        profile,
        total=total,
        regions=tuple(regions),
        ops=tuple(_row(op, count) for op in steady.ops),
        collectives=tuple(_row(row, count) for row in steady.collectives),
        lines=steady.lines and tuple(_row(line, count) for line in steady.lines),
        wall_seconds=_share(steady.wall_seconds, max(1, profile.steps)),
    )
    usage = analysis.usage._replace(seconds=shown.wall_seconds)
    vars(shown)["analysis"] = replace(analysis, roofline=Roofline(shown), usage=usage)
    return shown


def describe_basis(profile: ProfileData, per: str | None) -> str:
    """Words what the tables show, such as "one step (the mean of 12)"."""
    gpus, steps = _gpus(profile), profile.steps
    if profile.trace and not profile.trace.has_steps:
        text = "the whole trace"
    elif per == "total":
        text = f"the total of {units.plural(steps, 'step')}"
    else:
        text = "one step" + f" (the mean of {steps:,})" * (steps > 1)
    if gpus == 1:
        return text
    kind = "rank" if profile.job else "stage"
    if per == "total":
        return f"{text} on {units.plural(gpus, kind)}"
    return f"{text} of one {kind} (the mean of {gpus:,})"


def caption(profile: ProfileData, per: str | None) -> str:
    return f"The tables show {describe_basis(profile, per)}."


def _gpus(profile: ProfileData) -> int:
    return len(profile.plan.stages) if profile.plan and profile.plan.stages else rank_count(profile)


def _nodes(count: int, *roots: Node) -> tuple[Node, ...]:
    table = node_table(*roots)
    for name, column in table.items():
        if name.rpartition(".")[2] in METRICS and any(column):
            table[name] = [_share(each, count) for each in column]
    return nodes_in(table)


def _row(row: _Row, count: int) -> _Row:
    sums = (*METRICS, "seconds", "syncs")
    values = zip(row._fields, row, strict=True)
    divided: _Row = row._make(
        _share(each, count) if name in sums else each for name, each in values
    )
    return divided


def _share(amount: Any, count: int) -> Any:
    if not amount:
        return amount
    return amount // count if isinstance(amount, int) and not amount % count else amount / count
