"""Ops that are alike, taken together."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from flopsx.result.op import Op
from flopsx.units import block_pattern, describe_shapes, where

_Key = TypeVar("_Key", bound=Hashable)


def grouped(ops: Iterable[Op], key: Callable[[Op], _Key]) -> dict[_Key, list[Op]]:
    groups: dict[_Key, list[Op]] = {}
    for op in ops:
        groups.setdefault(key(op), []).append(op)
    return groups


def like_ops(ops: Iterable[Op]) -> list[list[Op]]:
    """Groups the calls of one op, with one shape, at the same place in numbered blocks."""

    def kind(op: Op) -> Hashable:
        place = block_pattern(op.module)
        return (place, op.name, op.shapes, op.dtype, op.phase, op.device, op.accuracy)

    return list(grouped(ops, kind).values())


def describe_ops(ops: Sequence[Op]) -> str:
    """Names a group of `like_ops()`."""
    first = ops[0]
    shapes = f" on {describe_shapes(first.shapes)}" if first.shapes else ""
    return f"{first.name}{shapes} {where(module_of(ops))} ({first.phase})"


def module_of(ops: Sequence[Op]) -> str | None:
    """The name of the module, or the pattern of the blocks, that they all ran in."""
    return ops[0].module if len({op.module for op in ops}) == 1 else block_pattern(ops[0].module)


def seconds_of(ops: Iterable[Op]) -> float:
    return sum(op.seconds or 0.0 for op in ops)


def heaviest(ops: Iterable[Op]) -> list[Op]:
    """The group of `like_ops()` with the most FLOPs."""
    return max(like_ops(ops), key=lambda group: sum(op.flops for op in group))


def is_backward_op(op: Op) -> bool:
    """Whether the op computes gradients. Its phase does not tell, since it may also recompute."""
    return "backward" in op.name
