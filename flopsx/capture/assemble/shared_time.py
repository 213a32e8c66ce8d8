"""Divides the time of each fused op that spans modules, by the least time that each part needs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from flopsx.result.metrics import CLOCKS, METRICS

TIMES = [n for n, each in METRICS.items() if each.unit == "seconds" and n != "shared_seconds"]

# The MACs, and the other FLOPs, that a typical device does in the time in which it moves one byte.
# Only their order of magnitude matters: they decide which part of a kernel limits its speed.
_CPU_RATES, _GPU_RATES = (5, 5), (100, 20)
_WORK = ("bytes", "macs", "other_flops", "flops")


def share_time(given: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """A fused op's own scope has its time. The scopes of its modules, below it, have its counts."""
    wholes: dict[int, list[int]] = defaultdict(list)
    parts: dict[int, list[int]] = defaultdict(list)
    for row, place in enumerate(given["place"]):
        if place.fused_op is None:
            continue
        # The row with the time has no counts. With detail="module", parts are accounts with work.
        has_work = given["bytes"][row] or given["flops"][row]
        is_part = has_work or (given["name"][row] is not None and given["calls"][row])
        (parts if is_part else wholes)[place.fused_op].append(row)
    if not parts:
        return given

    columns = {name: list(column) for name, column in given.items()}
    grids = {name: grid_of(columns[name]) for name in TIMES}
    for fused_op, rows in parts.items():
        weights = [_least_time(given, row) for row in rows]
        for whole in wholes[fused_op]:
            needs_accounts = columns["name"][whole] is None and columns["name"][rows[0]] is not None
            targets = [account_beside(columns, row) for row in rows] if needs_accounts else rows
            for name in TIMES:
                if (seconds := columns[name][whole]) is not None:
                    amounts = split(seconds, weights, grids[name])
                    for row, amount in zip(targets, amounts, strict=True):
                        columns[name][row] = (columns[name][row] or 0.0) + amount
        if sum(map(bool, weights)) > 1:
            mark_as_shared(columns, rows)
        for row in rows:
            if columns["name"][row] is None:
                for name in _WORK:
                    columns[name][row] = 0
    spent = {row for fused_op in parts for row in wholes[fused_op]}
    kept = [row for row in range(len(columns["place"])) if row not in spent]
    return {name: [column[row] for row in kept] for name, column in columns.items()}


def _least_time(columns: dict[str, Sequence[Any]], row: int) -> float:
    """Return a part's time at the device's peaks, in units of the time to move one byte."""
    moved, macs, other_flops, _ = (columns[name][row] for name in _WORK)
    if macs and not moved and columns["phase"][row] == "recompute":
        return 0  # attention's backward keeps the time of the scores that it computes again
    mac_rate, flop_rate = _CPU_RATES if columns["device"][row] == "cpu" else _GPU_RATES
    return float(max(moved, macs / mac_rate + other_flops / flop_rate))


def mark_as_shared(columns: dict[str, list[Any]], rows: Sequence[int]) -> None:
    for row in rows:
        known = (columns[name][row] for name in CLOCKS)
        columns["shared_seconds"][row] = next(each for each in known if each is not None)


def account_beside(columns: dict[str, list[Any]], row: int) -> int:
    """Append an empty account with the scope and phase of this row, and return its index."""
    for name, column in columns.items():
        is_amount = name in METRICS or name == "other_flops"
        blank = None if is_amount and METRICS.get(name, METRICS["calls"]).known == "measured" else 0
        column.append(blank if is_amount else column[row])
    columns["name"][-1], columns["dtype"][-1], columns["accuracy"][-1] = None, None, "exact"
    return len(columns["name"]) - 1


def grid_of(times: Sequence[float | None]) -> float:
    """Return the unit to which the extension rounds times, so that any sum of them is exact."""
    return math.ldexp(1.0, math.frexp(sum(filter(None, times)))[1] - 52)


def split(seconds: float, weights: Sequence[float], grid: float) -> list[float]:
    amounts = [seconds * weight / (sum(weights) or 1) // grid * grid for weight in weights]
    amounts[weights.index(max(weights))] += seconds - sum(amounts)
    return amounts
