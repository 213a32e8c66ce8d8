"""Matches recorded arguments with a schema of the installed torch, which may be another release."""

import functools
from collections.abc import Sequence
from typing import Any

from flopsx.capture.formulas import schema_of
from flopsx.traces.reading.operands import Operand, Tensor, Unknown

_NUMBERS = {"number": 1, "int": 1, "SymInt": 1, "float": 1.0, "bool": True}
_CODES = ("ScalarType", "Layout", "MemoryFormat")
# A trace has no values of these types. They rarely affect a count, and their defaults stand in.
_UNRECORDED = ("str", "Device", "Generator")


def overload_for(name: str, overloads: Sequence[str], operands: Sequence[Operand]) -> str | None:
    """Returns the overload that takes these arguments, and whose number of them is nearest."""
    kinds: tuple[Any, ...] = tuple(
        type(each) if type(each) is not Unknown else each for each in operands
    )
    return _overload_for(name, tuple(overloads), kinds) if operands else None


@functools.lru_cache(maxsize=4096)
def _overload_for(name: str, overloads: tuple[str, ...], kinds: tuple[Any, ...]) -> str | None:
    fitting = []
    for overload in overloads:
        declared = schema_of(name, overload).arguments
        if (
            all(map(_fits, declared, kinds))
            and all(each.has_default_value() for each in declared[len(kinds) :])
            and Tensor not in kinds[len(declared) :]
        ):
            guesses = sum(
                kind is type(None) and not _is_optional(a)
                for a, kind in zip(declared, kinds, strict=False)
            )
            fitting.append((abs(len(declared) - len(kinds)), guesses, overload))
    return min(fitting)[-1] if fitting else None


def _is_optional(argument: Any) -> bool:
    return str(argument.real_type).startswith("Optional")


def _type_of(argument: Any) -> str:
    text = str(argument.real_type)
    return text.removeprefix("Optional[")[:-1] if _is_optional(argument) else text


def _fits(argument: Any, kind: Any) -> bool:
    declared = _type_of(argument)
    if kind is type(None):
        # Some releases describe no list, and a tensor may be undefined.
        return _is_optional(argument) or declared not in _NUMBERS
    if kind is Tensor:
        return declared == "Tensor"
    if kind in (tuple, Unknown.LIST):
        # In torch 2.11, many ops also have an overload that takes the names of dimensions.
        return declared.startswith("List") and declared != "List[str]"
    if kind is float:
        return declared in ("number", "float")
    return declared in (*_NUMBERS, *_CODES, *(_UNRECORDED if kind is Unknown.VALUE else ()))


def arguments_for(schema: Any, operands: Sequence[Operand]) -> list[Any] | None:
    """Puts a default in place of each value that is not known. None if a tensor is not known."""
    arguments: list[Any] = []
    padded = [*operands, *[Unknown.VALUE] * len(schema.arguments)]
    for argument, operand in zip(schema.arguments, padded, strict=False):
        declared = _type_of(argument)
        if type(operand) is Unknown or (operand is None and not _is_optional(argument)):
            if declared.startswith("List") and "Tensor" in declared:
                return None
            default = (
                argument.default_value if argument.has_default_value() else _NUMBERS.get(declared)
            )
            operand = tuple(default) if isinstance(default, list) else default
        arguments.append(operand)
    return arguments
