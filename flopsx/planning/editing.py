"""Changes the counts of a profile from the meta device, and keeps its tree in step with its ops."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from flopsx.analysis.op_groups import sum_by_key
from flopsx.facade import Profile
from flopsx.result.cost import PHASES
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.tables import combine_rows, node_table, tree_of

_COUNTS = ("calls", "macs", "flops", "bytes", "masked_macs")


def with_ops(profile: Profile, changed: Iterable[Op]) -> Profile:
    ops, table = combine_rows(Op, changed), node_table(profile.total)
    names = (None, *table["name"][1:])
    for count in ("macs", "flops", "bytes"):
        own = sum_by_key(((op.module, op.phase), getattr(op, count) or 0) for op in ops)
        for phase in PHASES:
            table[f"own.{phase}.{count}"] = [own[name, phase] for name in names]
    return replace(profile, ops=ops, total=tree_of(table))


def with_nodes(profile: Profile, change: Callable[[Node, str | None], dict[str, Any]]) -> Profile:
    """`change` gets each node and its module's name, or None for the total, and returns fields."""

    def changed(node: Node, name: str | None) -> Node:
        children = tuple(changed(each, each.name) for each in node.children)
        return replace(node, children=children, **change(node, name))

    return replace(profile, total=changed(profile.total, None))


def repeated(op: Op, times: int) -> Op:
    counts: dict[str, Any] = {name: (getattr(op, name) or 0) * times for name in _COUNTS}
    return op._replace(**counts)


def accumulated(profile: Profile, passes: int) -> Profile:
    """Turns the profile of one micro-batch and an update into that of a whole step."""
    if passes == 1:
        return profile
    ops = (op if op.phase == "optimizer" else repeated(op, passes) for op in profile.ops)
    profile = with_nodes(with_ops(profile, ops), lambda node, _: {"calls": node.calls * passes})
    work = {name: getattr(profile, name) for name in ("samples", "tokens")}
    return replace(profile, **{name: each and each * passes for name, each in work.items()})
