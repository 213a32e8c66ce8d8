"""Reads and changes a profile from the meta device, and keeps its tree in step with its ops."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from flopsx.facade import Profile
from flopsx.result.cost import PHASES
from flopsx.result.grouping import sum_by_key
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.ranks import Collective
from flopsx.result.tables import combine_rows, module_names, node_table, tree_of

COUNTS = ("calls", "macs", "flops", "bytes", "masked_macs")
_Row = TypeVar("_Row", Op, Collective)


def with_ops(profile: Profile, changed: Iterable[Op]) -> Profile:
    ops, table = combine_rows(Op, changed), node_table(profile.total)
    names = module_names(table)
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


def repeated(row: _Row, times: int) -> _Row:
    names = (name for name in COUNTS if name in row._fields)
    counts: dict[str, Any] = {name: (getattr(row, name) or 0) * times for name in names}
    return row._replace(**counts)


def accumulated(profile: Profile, passes: int) -> Profile:
    """Turns the profile of one micro-batch and an update into that of a whole step."""
    if passes == 1:
        return profile
    ops = (op if op.phase == "optimizer" else repeated(op, passes) for op in profile.ops)
    profile = with_nodes(with_ops(profile, ops), lambda node, _: {"calls": node.calls * passes})
    work = {name: getattr(profile, name) for name in ("samples", "tokens")}
    work = {name: each and each * passes for name, each in work.items()}
    rows = tuple(repeated(row, passes) for row in profile.collectives)
    return replace(profile, collectives=rows, **work)


def node_at(profile: Profile, name: str | None) -> Node:
    return profile.total if name is None else profile[name]


def peak_bytes(profile: Profile) -> int:
    return profile.memory.peak_bytes if profile.memory else 0


def activation_bytes(profile: Profile, name: str | None = None) -> int:
    memory = node_at(profile, name).memory
    return memory.activation_bytes if memory else 0
