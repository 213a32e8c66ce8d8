"""Groups ops, and describes those groups."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from flopsx.result.grouping import grouped
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern, describe_shapes, where

BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_scaled_mm", *BATCHED_PRODUCTS)
_WITH_MACS = ("product", "convolution", "attention", "recurrent", "transformer layer")


def slowest_first(ops: Iterable[Op], key: Callable[[Op], Hashable]) -> list[list[Op]]:
    return sorted(grouped(ops, key).values(), key=seconds_of, reverse=True)


def slowest(ops: Iterable[Op], key: Callable[[Op], Hashable]) -> list[Op]:
    """Returns the group of ops with the most time, or an empty list if there are no ops."""
    return next(iter(slowest_first(ops, key)), [])


def like_ops(ops: Iterable[Op]) -> list[list[Op]]:
    """Groups the calls of one op, with one shape, at the same place in numbered blocks."""

    def kind(op: Op) -> Hashable:
        place = block_pattern(op.module)
        return (place, op.name, op.shapes, op.dtype, op.phase, op.device, op.accuracy)

    return list(grouped(ops, kind).values())


def describe_ops(ops: Sequence[Op], where: Callable[[str | None], str] = where) -> str:
    """Names a group from `like_ops()` by its op, shapes, module and phase."""
    first = ops[0]
    shapes = f" on {describe_shapes(first.shapes)}" if first.shapes else ""
    return f"{first.name}{shapes} {where(module_of(ops))} ({first.phase})"


def module_of(ops: Sequence[Op]) -> str | None:
    """Returns the module that the ops ran in, or the name pattern of their numbered blocks."""
    return ops[0].module if len({op.module for op in ops}) == 1 else block_pattern(ops[0].module)


def seconds_of(ops: Iterable[Op]) -> float:
    return sum(op.seconds or 0.0 for op in ops)


def heaviest(ops: Iterable[Op]) -> list[Op]:
    """Returns the group from `like_ops()` that has the most FLOPs, or else the most time."""
    return max(like_ops(ops), key=lambda ops: (sum(op.flops or 0 for op in ops), seconds_of(ops)))


def is_backward_op(op: Op) -> bool:
    """Whether the op computes gradients. The phase cannot tell, since such ops also recompute."""
    return "backward" in op.name


def matrix_sizes(op: Op) -> tuple[int, int, int] | None:
    """Returns the rows, inner size and columns of a matrix multiplication, and else None."""
    operands = [shape for shape in op.shapes or () if len(shape) >= 2]
    if op.name not in MATRIX_PRODUCTS or len(operands) < 2:
        return None
    rows, inner = operands[-2][-2:]
    return rows, inner, operands[-1][-1]


def macs_of(ops: Iterable[Op]) -> int:
    return sum(op.macs or 0 for op in ops)


def has_ops(profile: ProfileData) -> bool:
    """Whether ops were recorded. A trace without shapes has them, but does not count them."""
    return profile.trace is not None or profile.total.forward.flops is not None


def may_have_macs(op: Op) -> bool:
    """Whether the op has MACs, or is of a kind that could have some that were not counted."""
    return bool(op.macs) or (op.accuracy == "uncounted" and op.family in _WITH_MACS)
