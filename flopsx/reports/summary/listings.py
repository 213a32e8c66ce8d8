"""The small tables of a report: communication, the ranks' times and a search's layouts."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.lines import name_of
from flopsx.reports.table.rows import label_of
from flopsx.result.grouping import grouped
from flopsx.result.metrics import add_up
from flopsx.result.parts.lines import by_line
from flopsx.result.ranks import Collective, RankTime, Spread
from flopsx.result.tables import combine_rows
from flopsx.units import block_pattern

_MOST_LINES = 100
_OF_EVERY_SEARCH = re.compile(r"--train|--optimizer adamw")


class Listing(NamedTuple):
    """A table with a column of names and columns of numbers, the most important row first."""

    heading: str
    titles: tuple[str, ...]
    rows: list[tuple[str, ...]]


def listings(profile: Analyzed) -> Iterator[Listing]:
    """Yields the tables that have rows, without the columns in which nothing is known."""
    for each in (layouts(profile), _communication(profile), _transfers(profile), _spreads(profile)):
        if each.rows:
            columns = zip(each.titles, *each.rows, strict=True)
            known = (cells for cells in columns if set(cells[1:]) != {"n/a"})
            titles, *rows = zip(*known, strict=True)
            yield Listing(each.heading, titles, rows)


def _communication(profile: Analyzed) -> Listing:
    groups = grouped(
        profile.collectives,
        lambda row: (row.name, block_pattern(row.module), row.phase, row.group_size),
    )
    ranked = []
    for rows in groups.values():
        first = rows[0]
        module = first.module if len(rows) == 1 else block_pattern(first.module)
        seconds = sum(row.wait_seconds or 0.0 for row in rows)
        is_recorded = profile.trace is not None and first.busy_seconds is not None
        moved = add_up([row.bytes for row in rows])
        cells = (
            f"{label_of(module)}: {first.name}",
            first.phase,
            "n/a" if first.group_size is None else f"{first.group_size:,}",
            units.calls(sum(row.calls for row in rows)),
            units.count(moved),
            # With kernel records, the table of transfers says how long the device was held up.
            units.duration(None if first.wait_seconds is None or is_recorded else seconds),
        )
        ranked.append((-seconds, -(moved or 0), cells))
    titles = ("module and call", "phase", "group", "calls", "bytes", "waited")
    return Listing("Communication", titles, [cells for _, _, cells in sorted(ranked)])


def _transfers(profile: Analyzed) -> Listing:
    folded = (
        row._replace(module=block_pattern(row.module), group=None) for row in profile.transfers
    )
    rows: list[tuple[str, ...]] = [
        (
            f"{label_of(row.module)}: {row.name}",
            row.phase,
            *map(units.duration, (row.kernel_seconds, row.busy_seconds)),
            "n/a" if row.hidden_share is None else f"{row.hidden_share:.0%}",
        )
        for row in sorted(
            combine_rows(Collective, folded), key=lambda row: -(row.busy_seconds or 0)
        )
    ]
    titles = ("module and call", "phase", "ran", "exposed", "hidden")
    return Listing("Transfers, and how much of them computation hid", titles, rows)


def _spreads(profile: Analyzed) -> Listing:
    def gap(spread: Spread) -> tuple[bool, float]:
        return spread.module is None, spread.slowest.seconds - spread.median.seconds

    def cell(time: RankTime) -> str:
        return f"{units.duration(time.seconds)} ({time.rank})"

    spreads = [each for each in profile.job.spreads if each.ranks > 1] if profile.job else []
    rows: list[tuple[str, ...]] = [
        (
            "(whole step)" if each.module is None else label_of(each.module),
            *map(cell, (each.fastest, each.median, each.slowest)),
        )
        for each in sorted(spreads, key=gap, reverse=True)
    ]
    heading = "Time a step without waits, with the rank in brackets"
    return Listing(heading, ("module", "fastest", "median", "slowest"), rows)


def source_lines(profile: Analyzed) -> Listing:
    rows: list[tuple[str, ...]] = [
        (
            name_of(each),
            f"{each.function}() {units.where(each.module)}",
            units.duration(each.seconds),
            units.calls(each.syncs) if each.syncs else "",
        )
        for each in by_line(profile.lines or ())[:_MOST_LINES]
    ]
    return Listing("Source lines", ("line", "function", "time outside ops", "values read"), rows)


def layouts(profile: Analyzed) -> Listing:
    search = profile.plan.search if profile.plan else None
    rows: list[tuple[str, ...]] = [
        (
            " ".join(_OF_EVERY_SEARCH.sub("", each.options).split()) or "(as given)",
            units.duration(each.seconds),
            units.describe_bytes(each.needed_bytes),
        )
        for each in (search.layouts if search else ())
    ]
    return Listing("Layouts that fit, fastest first", ("options", "step", "memory"), rows)
