"""Explains the figures of a table that a reader would wonder about."""

import re
from collections.abc import Iterator, Sequence

from flopsx import units
from flopsx.analysis.op_groups import has_ops, is_backward_op, macs_of
from flopsx.analysis.summary import Analyzed
from flopsx.result.cost import Cost
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.metrics import clock_of, is_too_short_for_events
from flopsx.result.node import Node
from flopsx.result.op import Op

_LOSS = re.compile(r"(?<![a-z])loss(?![a-z])|cross_entropy")
_NOTABLE = 0.05


def explanations(profile: Analyzed) -> list[str]:
    return [*_own_work(profile), *_fused_attention(profile.ops)]


def _own_work(profile: Analyzed) -> Iterator[str]:
    """Describes the work that models do between their children, which has no row in a tree."""
    ops = grouped((op for op in profile.ops if op.phase != "optimizer"), lambda op: op.module)
    whole = profile.total.all_phases
    # Shares are of the wall time, as in findings, unless the summed times of ranks exceed it.
    every = max(_size(whole, whole), (whole.seconds and profile.analysis.usage.seconds) or 0)
    for model in profile.total.children:
        # Wrappers, such as PEFT's, put the module that computes the loss a few levels down.
        chain = [model]
        while len(chain[-1].children) == 1 and chain[-1].children[0].children:
            chain.append(chain[-1].children[0])
        node = next((each for each in chain if _loss_of(ops.get(each.name, ()))), model)
        if node.children and has_ops(profile):
            yield from _describe(node, ops.get(node.name, ()), whole, every)
    if _loss_of(ops.get(None, ())) and (profile.total.children or not profile.trace):
        outside = _own(profile.total)
        yield (
            f"Outside any module, forward and backward took {_amount(_size(outside, whole), whole)}"
            f": {_parts(ops[None], outside, whole)}."
        )


def _describe(node: Node, ops: Sequence[Op], whole: Cost, every: float) -> Iterator[str]:
    own = _own(node)
    share = _size(own, whole) / (every or 1)
    if share >= _NOTABLE or (share and _loss_of(ops)):
        yield (
            f"{node.type}'s own code, without its children, took "
            f"{_amount(_size(own, whole), whole)} ({units.percent(share)}): "
            f"{_parts(ops, own, whole)}."
        )


def _parts(ops: Sequence[Op], own: Cost, whole: Cost) -> str:
    loss = _loss_of(ops)
    sizes = sum_by_key(
        ("the loss" if op.name in loss else op.name, _size(op.cost, whole)) for op in ops
    )
    rest = _size(own, whole) - sum(sizes.values())
    largest = sorted(sizes, key=lambda name: (name != "the loss", -sizes[name]))[:2]
    parts = {name: sizes.pop(name) for name in largest}
    parts |= {"other ops": sum(sizes.values()), "the code between ops": rest}
    least = 0.01 * _size(own, whole)
    named = [name for name, size in parts.items() if size > least or name == "the loss"]
    if len(named) == 1:
        return named[0]
    named.sort(key=lambda name: -parts[name])
    return ", ".join(f"{name} {_amount(parts[name], whole)}" for name in named)


def _loss_of(ops: Sequence[Op]) -> set[str]:
    """Returns the names of the ops that compute a loss, with the log-softmax of a cross entropy."""
    # Only its name tells that a fused or custom op computes a loss.
    unknown = (op.name for op in ops if op.family in ("fused", "custom", None))
    loss = {op.name for op in ops if op.family == "loss"} | set(filter(_LOSS.search, unknown))
    is_entropy = any("nll_loss" in name for name in loss)
    return loss | {op.name for op in ops if is_entropy and "log_softmax" in op.name}


def _own(node: Node) -> Cost:
    return node.own.forward + node.own.backward + node.own.recompute


def _size(cost: Cost, whole: Cost) -> float:
    return (getattr(cost, clock_of(whole)) if whole.seconds else cost.flops) or 0.0


def _amount(size: float, whole: Cost) -> str:
    if not whole.seconds:
        return f"{units.count(size)} FLOPs"
    return "at least " * is_too_short_for_events(whole) + units.duration(size)


def _fused_attention(ops: Sequence[Op]) -> Iterator[str]:
    again = [op for op in ops if op.phase == "recompute"]
    fused = macs_of(op for op in again if op.family == "attention" and is_backward_op(op))
    if fused:
        is_all = fused == macs_of(again)
        part = "The recompute row is" if is_all else f"Of recompute, {units.count(fused)} MACs are"
        text = f"{part} fused attention: its backward computes the scores again."
        is_timed = any(op.seconds for op in ops)
        yield text + " That time is part of backward." * is_timed
