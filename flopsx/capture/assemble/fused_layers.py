"""Divides torch's fused attention and encoder layers among the children whose weights they use.

In inference such a layer runs as one op, and calls no child. Each child's MACs are known exactly.
Bytes and time are divided in proportion to FLOPs, and that time is marked as shared.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flopsx.capture.assemble.shared_time import (
    TIMES,
    account_beside,
    grid_of,
    mark_as_shared,
    split,
)
from flopsx.capture.modules.tree import Branch
from flopsx.result.op import Shapes

_ATTENTION = "aten::_native_multi_head_attention"
_ENCODER = "aten::_transformer_encoder_layer_fwd"


def divide_fused_layers(given: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    if _ATTENTION not in given["name"] and _ENCODER not in given["name"]:
        return given
    columns = {name: list(column) for name, column in given.items()}
    grids = {name: grid_of(columns[name]) for name in TIMES}
    for row, name in enumerate(given["name"]):
        if name in (_ATTENTION, _ENCODER) and (shapes := given["shapes"][row]):
            calls, macs = given["calls"][row], given["macs"][row]
            if parts := _products(name, given["place"][row].branch, shapes, calls, macs):
                _divide(columns, row, parts, grids)
    return dict(columns)


def _products(
    name: str, branch: Branch, shapes: Shapes, calls: int, macs: int
) -> dict[Branch, int]:
    """Return each child's MACs. Nested inputs have no shape, and their layer stays whole."""
    if len(shapes) < 2:
        return {}
    elements = calls * math.prod(shapes[0])
    projection = elements * shapes[0][-1]
    try:
        if name == _ATTENTION:
            return {branch.children["out_proj"]: projection}
        attention, hidden = branch.children["self_attn"], elements * shapes[1][0]
        return {
            attention: macs - projection - 2 * hidden,
            attention.children["out_proj"]: projection,
            branch.children["linear1"]: hidden,
            branch.children["linear2"]: hidden,
        }
    except KeyError:
        return {}  # the op was called by some other module


def _divide(
    columns: dict[str, list[Any]], row: int, parts: dict[Branch, int], grids: dict[str, float]
) -> None:
    rows = [row]
    for branch, macs in parts.items():
        # The new row has no calls, so that the op's calls still add up.
        part = account_beside(columns, row)
        for name in ("name", "dtype", "accuracy"):
            columns[name][part] = columns[name][row]
        columns["place"][part] = replace(columns["place"][row], branch=branch, region=None)
        columns["macs"][part], columns["flops"][part] = macs, 2 * macs
        columns["macs"][row] -= macs
        columns["flops"][row] -= 2 * macs
        rows.append(part)

    weights = [columns["flops"][each] for each in rows]
    for part, weight in zip(rows[1:], weights[1:], strict=True):
        columns["bytes"][part] = columns["bytes"][row] * weight // (sum(weights) or 1)
    columns["bytes"][row] -= sum(columns["bytes"][part] for part in rows[1:])
    for name in TIMES:
        if (seconds := columns[name][row]) is not None:
            for part, amount in zip(rows, split(seconds, weights, grids[name]), strict=True):
                columns[name][part] = amount
    mark_as_shared(columns, rows)
    # A module's host time is in its account.
    for part in rows[1:]:
        seconds = columns["host_seconds"][part]
        for owner, amount in ((part, seconds), (row, -seconds)):
            account = account_beside(columns, owner)
            columns["host_seconds"][account] = amount
