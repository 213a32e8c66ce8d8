"""Tensor types whose sizes may be expressions in a graph's symbols."""

import functools
import math
import operator
from types import CodeType
from typing import Any, NamedTuple

import torch

# The functions that size expressions use, in printed graphs and in generated code.
_FUNCTIONS = {
    "__builtins__": {"max": max, "min": min, "abs": abs, "int": int, "float": float},
    "math": math,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "PowByNatural": operator.pow,
    "CeilToInt": math.ceil,
    "ceiling": math.ceil,
    "FloorToInt": math.floor,
    "floor": math.floor,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "ToFloat": float,
}


class Shape(NamedTuple):
    dtype: str
    sizes: str  # such as "2, s0 + 1"


class Symbolic(NamedTuple):
    expression: str


class Sizes:
    """Evaluates sizes with the symbols' values in one run. A data-dependent size is None."""

    def __init__(self, symbols: dict[str, int]) -> None:
        self._symbols = symbols
        self._known: dict[str, tuple[Any, ...] | None] = {}

    def of(self, expressions: str) -> tuple[Any, ...] | None:
        if expressions not in self._known:
            try:
                self._known[expressions] = eval(_compiled(expressions), _FUNCTIONS, self._symbols)
            except (NameError, SyntaxError, ArithmeticError):
                self._known[expressions] = None
        return self._known[expressions]

    def numel(self, shape: Shape | None) -> int | None:
        sizes = self.of(shape.sizes) if shape else None
        return None if sizes is None else int(math.prod(sizes))

    def bytes(self, shape: Shape) -> int:
        itemsize: int = getattr(torch, shape.dtype).itemsize
        return (self.numel(shape) or 0) * itemsize


@functools.lru_cache(maxsize=4096)
def _compiled(expressions: str) -> CodeType:
    return compile(f"(*[{expressions}],)", "<sizes>", "eval")
