"""Applies the cost rules of a live profile to recorded arguments. It needs torch.

A trace has no results, so an op is run on the meta device to get their shapes.
"""

import contextlib
import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

from flopsx.capture import formulas
from flopsx.capture.libraries.delegating import DELEGATING
from flopsx.traces.counts.libraries import LIBRARY_OPS, library_call
from flopsx.traces.counts.old_convolutions import OLD_BACKWARD, OldConvolutions
from flopsx.traces.counts.overloads import arguments_for, overload_for
from flopsx.traces.reading.operands import Counted, Operand, Tensor, Unknown

Operands = tuple[Operand, ...]

# Their arithmetic follows from their inputs, and their main result is like the first of those. So
# they can be counted where the meta device has no kernel, or rejects a value that was assumed.
_SHAPE_KEEPING = ("attention", "normalization", "softmax", "pointwise", "dropout", "fill")
_REDUCING = ("reduction", "loss", "optimizer")


class Rules:
    def __init__(self, recorded: Callable[[str | None], list[Operands]]) -> None:
        """`recorded` gives the arguments in the trace of the op with a name, or of all ops."""
        self._recorded = recorded
        self._costs: dict[tuple[str, Operands], Counted | None] = {}
        self._pointwise: dict[tuple[str, str, Operands], list[Operand] | None] = {}
        self._treatments = functools.cache(formulas.treatments_by_overload)
        formulas.adopt_torch_formulas()

    def family_of(self, name: str) -> str | None:
        return "convolution" if name == OLD_BACKWARD else formulas.FAMILIES[name]

    def treatment_of(self, name: str, operands: Callable[[], Operands | None]) -> str:
        if name == OLD_BACKWARD or formulas.has_formula(name):
            return "formula"
        if name in DELEGATING:
            return "delegating"
        if name in LIBRARY_OPS and LIBRARY_OPS[name].may_delegate:
            return "inner ops"
        if name in LIBRARY_OPS:
            return "formula" if library_call(name, operands() or ()) else "uncounted"
        treatments = self._treatments(name)
        if len(kinds := set(treatments.values())) > 1:
            overload = overload_for(name, tuple(treatments), operands() or ())
            if overload is not None:
                return treatments[overload]
        likely = (each for each in ("contraction", "formula", "inner ops") if each in kinds)
        return next(likely, None) or next(iter(kinds), "uncounted")

    def cost_of(self, name: str, operands: Operands) -> Counted | None:
        # A scale or a rate affects no count, and would make each step's calls differ.
        key = name, tuple(0.5 if type(e) is float and e % 1 and abs(e) < 1 else e for e in operands)
        if key not in self._costs:
            self._costs[key] = self._count(*key)
        return self._costs[key]

    def _count(self, name: str, operands: Operands) -> Counted | None:
        if name in LIBRARY_OPS and not formulas.has_formula(name):
            named = library_call(name, operands)
            return named and _by_rule(name, *named)
        family = self.family_of(name)
        if family in ("convolution", "resampling") and Unknown.LIST in operands:
            call = self._old_convolutions.call_of(name, operands)
            counted = call and _by_rule(call.name, "", call.arguments, call.results)
            return (
                counted._replace(is_upper_bound=call.is_upper_bound) if call and counted else None
            )
        treatments = self._treatments(name)
        overload = overload_for(name, tuple(treatments), operands) if family else None
        if overload is None:
            return None
        schema = formulas.schema_of(name, overload)
        if (arguments := arguments_for(schema, tuple(map(self._with_dtypes, operands)))) is None:
            return None
        results = self._results_of(schema, arguments) or _results_like(schema, arguments, family)
        if results is None:
            return None
        if formulas.has_formula(name):
            return _by_formula(name, overload, arguments, results)
        return _by_rule(name, overload, arguments, results)

    def _results_of(self, schema: Any, arguments: list[Operand]) -> list[Operand] | None:
        """The meta device is slow, so a pointwise op is run on it only once for any sizes."""
        if torch.Tag.pointwise not in _op_of(schema).tags:
            return _results_on_meta(schema, arguments)
        key = schema.name, schema.overload_name, tuple(map(_shrunk, arguments))
        if key not in self._pointwise:
            self._pointwise[key] = _results_on_meta(schema, key[2])
        given = zip(schema.arguments, arguments, strict=True)
        shapes = [e.sizes[::-1] for each, e in given if type(e) is Tensor and not each.is_out]
        sizes = tuple(min(n) and max(n) for n in zip_longest(*shapes, fillvalue=1))[::-1]
        results = self._pointwise[key] or []
        return [e._replace(sizes=sizes) if type(e) is Tensor else e for e in results]

    @functools.cached_property
    def _old_convolutions(self) -> OldConvolutions:
        return OldConvolutions(self._recorded)

    def _with_dtypes(self, operand: Operand) -> Operand:
        """A tensor in a list gets the dtype that tensors of its shape mostly have in the trace."""
        if type(operand) is not tuple or not operand or type(operand[0]) is not Tensor:
            return operand
        tensors: Any = operand
        known = (self._dtypes.get(each.sizes) for each in tensors)
        dtype = next(filter(None, known), None) or self._dtypes.get(None, "float32")
        return tuple(each._replace(dtype=dtype) for each in tensors)

    @functools.cached_property
    def _dtypes(self) -> dict[tuple[int, ...] | None, str | None]:
        tensors = [each for call in self._recorded(None) for each in call if type(each) is Tensor]
        seen = Counter((sizes, each.dtype) for each in tensors for sizes in (each.sizes, None))
        return dict(key for key, _ in reversed(seen.most_common()))


def _shrunk(operand: Operand) -> Operand:
    if type(operand) is not Tensor:
        return operand
    return Tensor(operand.dtype, tuple(min(1, size) for size in operand.sizes))


def _op_of(schema: Any) -> Any:
    space, _, name = schema.name.partition("::")
    return getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")


def _results_on_meta(schema: Any, arguments: Sequence[Operand]) -> list[Operand] | None:
    if schema.name == "aten::_local_scalar_dense":
        return [None]
    if not any(
        type(each) is Tensor and each.sizes and each.dtype == "float64" for each in arguments
    ):
        # Such a tensor is a Python number, which does not widen the result.
        numbers: dict[Operand, Operand] = {Tensor("float64", ()): Tensor("float32", ())}
        arguments = [*arguments[:1], *(numbers.get(each, each) for each in arguments[1:])]
    # Any failure only means that the shapes are not known.
    with formulas.unobserved_on_meta(), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")  # they would be about the traced program
        given = list(zip(schema.arguments, map(_on_meta, arguments), strict=True))
        args = [value for each, value in given if not each.kwarg_only]
        made = _op_of(schema)(
            *args, **{each.name: value for each, value in given if each.kwarg_only}
        )
        return list(map(_described, made if len(schema.returns) > 1 else [made]))
    return None


def _results_like(schema: Any, arguments: Sequence[Operand], family: str | None) -> Any:
    first = next((each for each in arguments if type(each) is Tensor), None)
    if first is None or family not in (*_SHAPE_KEEPING, *_REDUCING):
        return None
    small = Tensor(first.dtype, ())
    main = Tensor(first.dtype, first.sizes) if family in _SHAPE_KEEPING else small
    return [main, *[small] * (len(schema.returns) - 1)]


def _on_meta(operand: Any) -> Any:
    if type(operand) is not Tensor:
        return list(map(_on_meta, operand)) if type(operand) is tuple else operand
    dtype = getattr(torch, str(operand.dtype))
    if operand.strides:
        return torch.empty_strided(operand.sizes, operand.strides, dtype=dtype, device="meta")
    return torch.empty(operand.sizes, dtype=dtype, device="meta")


def _described(value: Any) -> Operand:
    if isinstance(value, torch.Tensor):
        return Tensor(str(value.dtype).removeprefix("torch."), tuple(value.shape))
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return value if isinstance(value, int | float) else None


def _plain(operand: Any) -> Any:
    if type(operand) is not Tensor:
        return list(map(_plain, operand)) if type(operand) is tuple else operand
    pairs = zip(operand.sizes, operand.strides or operand.sizes, strict=True)
    return operand.dtype, operand.sizes, math.prod(n for n, stride in pairs if stride or not n)


def _by_rule(
    name: str, overload: str, arguments: Sequence[Operand], results: Sequence[Operand]
) -> Counted | None:
    try:
        found = formulas.cost_by_rule(
            name, overload, *map(_plain, (tuple(arguments), tuple(results)))
        )
    except (IndexError, RuntimeError):  # a dtype that this torch lacks, or a number beyond 64 bits
        return None
    return Counted(*found[:4], tuple(map(tuple, found[4])) or None) if found else None


def _by_formula(
    name: str, overload: str, arguments: Sequence[Operand], results: Sequence[Operand]
) -> Counted | None:
    def as_in_a_tap(operand: Any) -> Any:
        if type(operand) is tuple:
            return None, tuple(map(as_in_a_tap, operand))
        return operand[:2] if type(operand) is Tensor else operand

    given = (list(map(as_in_a_tap, each)) for each in (arguments, results))
    if (counts := formulas.apply_formula(name, overload, *given)) is None:
        return None
    tensors = [_plain(each) for each in (*results, *arguments) if type(each) is Tensor]
    usual = sum(getattr(torch, dtype).itemsize * elements for dtype, _, elements in tensors)
    macs, flops, moved = counts
    moved = usual if moved is None else moved
    return Counted(
        (macs, flops, moved, 0), (0, 0, 0, 0), False, tensors[0][0] if tensors else None, None
    )
