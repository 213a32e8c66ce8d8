"""Shares the time of each fused kernel that spans modules among them, by their bytes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from flopsx.result.metrics import CLOCKS, METRICS

_TIMES = [name for name, each in METRICS.items() if each.unit == "seconds"]


def share_time(given: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Such a kernel has a scope with its time, and below that its modules' with its counts."""
    wholes: dict[int, list[int]] = defaultdict(list)
    parts: dict[int, list[int]] = defaultdict(list)
    for row, place in enumerate(given["place"]):
        if place.kernel is None:
            continue
        # A row that only takes time has no counts. Without ops, the parts are accounts with bytes.
        is_part = given["bytes"][row] or (given["name"][row] is not None and given["calls"][row])
        (parts if is_part else wholes)[place.kernel].append(row)
    if not parts:
        return given

    columns = {name: list(column) for name, column in given.items()}
    times = [name for name in _TIMES if name != "shared_seconds"]
    grids = {name: grid_of(columns[name]) for name in times}
    for kernel, rows in parts.items():
        weights = [columns["bytes"][row] for row in rows]
        for whole in wholes[kernel]:
            needs_accounts = columns["name"][whole] is None and columns["name"][rows[0]] is not None
            targets = [account_beside(columns, row) for row in rows] if needs_accounts else rows
            for name in times:
                if (seconds := columns[name][whole]) is not None:
                    amounts = split(seconds, weights, grids[name])
                    for row, amount in zip(targets, amounts, strict=True):
                        columns[name][row] = (columns[name][row] or 0.0) + amount
        for row in rows:
            known = (columns[name][row] for name in CLOCKS)
            columns["shared_seconds"][row] = next(each for each in known if each is not None)
    spent = {row for kernel in parts for row in wholes[kernel]}
    kept = [row for row in range(len(columns["place"])) if row not in spent]
    return {name: [column[row] for row in kept] for name, column in columns.items()}


def account_beside(columns: dict[str, list[Any]], row: int) -> int:
    for name, column in columns.items():
        is_amount = name in METRICS or name == "other_flops"
        blank = None if is_amount and METRICS.get(name, METRICS["calls"]).known == "measured" else 0
        column.append(blank if is_amount else column[row])
    columns["name"][-1], columns["dtype"][-1], columns["accuracy"][-1] = None, None, "exact"
    return len(columns["name"]) - 1


def grid_of(times: Sequence[float | None]) -> float:
    """The extension cycle times to this, so that any sum of them is exact."""
    return math.ldexp(1.0, math.frexp(sum(filter(None, times)))[1] - 52)


def split(seconds: float, weights: list[int], grid: float) -> list[float]:
    amounts = [seconds * weight / (sum(weights) or 1) // grid * grid for weight in weights]
    amounts[weights.index(max(weights))] += seconds - sum(amounts)
    return amounts
