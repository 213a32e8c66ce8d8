"""Costs that users give: formulas for their own ops, and declared costs."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from flopsx.capture.libraries.delegating import DELEGATING
from flopsx.capture.native import native
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.warning import warn
from flopsx.hardware.kernels import kernel_family
from flopsx.result.cost import Cost

Counts = tuple[int, int, int | None]  # MACs, FLOPs and bytes
Formula = Callable[..., int | Cost | Mapping[str, int]]

# Takes an op's arguments, keyword arguments and result.
_Adapter = Callable[[list[Any], dict[str, Any], Any], Counts]

_formulas: dict[str, _Adapter] = {}
_failed: set[str] = set()
_seen_in_torch: set[object] = set()


class _Families(dict[str, str | None]):
    """The family of each op by its name, looked up in the cost rules at first use."""

    def __missing__(self, name: str) -> str | None:
        if name.startswith("region::"):
            return "declared"
        if name.startswith("kernel::"):
            return kernel_family(name.removeprefix("kernel::"))
        if name in DELEGATING and name not in _formulas:
            return DELEGATING[name].family
        if family := native.family_of(name):
            return self.setdefault(name, family)
        return "fused" if name.startswith("inductor::") else "custom" if name in _formulas else None


FAMILIES = _Families()


def register_formula(op: Any, formula: Formula) -> None:
    """Give a cost to `op`, in all its overloads, in every profile from now on.

    `op` is a custom op, an entry of `torch.ops`, or a name such as "mylib::fused". `formula` gets
    the op's arguments, with meta tensors for its tensors. It returns the MACs as an int, or a
    `Cost` or dict with any of `macs`, `flops` and `bytes`. The formula covers the whole call,
    so ops that run inside it are not counted again.

        flopsx.register_formula("mylib::project", lambda x, w: x.numel() * w.shape[0])
    """
    name = _name_of(op)
    if not callable(formula):
        raise TypeError(f"the formula for {name} must be callable, not {type(formula).__name__}")
    if not native.op_statuses(name):
        raise ValueError(f"there is no op named {name!r}. Define it before giving it a formula.")
    native.set_user_formula(name, True)
    if not _is_tapped(name):
        native.set_user_formula(name, False)
        raise ValueError(
            f"{name} never runs as an op of its own: it is a view, takes no tensor, or is "
            "composed of other ops, which are counted instead"
        )
    _formulas[name] = lambda args, kwargs, _: to_counts(formula(*args, **kwargs))
    _failed.discard(name)


def to_counts(cost: Any) -> Counts:
    """Check a user's cost. FLOPs default to twice the MACs, and bytes to the usual model."""
    if isinstance(cost, Cost):
        cost = {"macs": cost.macs, "flops": cost.flops, "bytes": cost.bytes}
    elif not isinstance(cost, Mapping):
        cost = {"macs": _whole("the cost", cost)}
    if unknown := set(cost) - {"macs", "flops", "bytes"}:
        raise ValueError(f"a cost has macs, flops and bytes, but no {sorted(unknown)}")
    macs, flops, moved = (_whole(key, cost.get(key) or 0) for key in ("macs", "flops", "bytes"))
    if 0 < flops < 2 * macs:
        raise ValueError(f"flops ({flops}) must include two for each of the macs ({macs})")
    return macs, flops or 2 * macs, moved or None


def tap_new_ops() -> None:
    native.install_taps()
    adopt_torch_formulas()


def adopt_torch_formulas() -> None:
    """Use the formulas of torch.utils.flop_counter for ops that flopsx has no formula for."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    if len(registry) == len(_seen_in_torch):
        return
    for op, formula in list(registry.items()):
        if op in _seen_in_torch:
            continue
        name = getattr(op, "_qualified_op_name", None)
        if name and name not in _formulas and "uncounted" in _treatments(name):
            _formulas[name] = _from_torch(formula)
            native.set_user_formula(name, True)
        _seen_in_torch.add(op)


@functools.cache
def schema_of(name: str, overload: str) -> Any:
    return torch._C._get_schema(name, overload)


def schema_arguments(name: str, overload: str) -> list[tuple[str, Any]] | None:
    """Return the names and defaults of an op's parameters, or None if there is no such op."""
    try:
        return [(each.name, each.default_value) for each in schema_of(name, overload).arguments]
    except RuntimeError:
        return None


def has_formula(name: str) -> bool:
    """Whether the op has a formula in Python."""
    return name in _formulas


def treatments_by_overload(name: str) -> dict[str, str]:
    """Say how a live profile treats each overload, as "formula" or "inner ops" for example."""
    return {overload: treatment for _, overload, treatment, _ in native.op_statuses(name)}


cost_by_rule = native.cost_of


@contextlib.contextmanager
def unobserved_on_meta() -> Iterator[None]:
    """Hide the ops that run meanwhile from a live profile, and from the program's modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        token = native.mute()
        try:
            yield
        finally:
            native.unmute(token)


def _from_torch(formula: Callable[..., Any]) -> _Adapter:
    def adapter(args: list[Any], kwargs: dict[str, Any], result: Any) -> Counts:
        # torch's formulas count the products alone, at two FLOPs each.
        flops = _whole("the FLOP count", formula(*args, **kwargs, out_val=result))
        return flops // 2, flops, None

    return adapter


def _treatments(name: str) -> set[str]:
    return set(treatments_by_overload(name).values())


def _is_tapped(name: str) -> bool:
    return bool(_treatments(name) - {"inner ops", "no work"})


def _name_of(op: Any) -> str:
    if isinstance(op, str):
        return op.partition(".")[0] if "::" in op else op.replace(".", "::", 1)
    if isinstance(op, torch._ops.OpOverload):
        return str(op._schema.name)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return str(op._qualified_op_name)
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        return op._qualname
    raise TypeError(
        'op must be a custom op, an entry of torch.ops or a name such as "mylib::fused", not '
        f"{type(op).__name__}. For a kernel that bypasses the dispatcher, use flopsx.region()."
    )


def _whole(what: str, value: Any) -> int:
    try:
        number = (
            int(value) if isinstance(value, float) and value % 1 == 0 else operator.index(value)
        )
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}") from None
    if not 0 <= number < 2**100:
        raise ValueError(f"{what} must lie between 0 and 2**100, not {number}")
    return number


def _rebuild(operand: Any) -> Any:
    if not isinstance(operand, tuple):
        return operand
    dtype, contents = operand
    if dtype is None:
        return [_rebuild(item) for item in contents]
    if contents is None:
        return getattr(torch, dtype)
    return torch.empty(contents, dtype=getattr(torch, dtype), device="meta")


@never_compiled
def apply_formula(name: str, overload: str, arguments: Any, results: Any) -> Counts | None:
    if name in _failed:
        return None
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args, kwargs = [], {}
            declared = schema_of(name, overload).arguments
            for argument, value in zip(declared, map(_rebuild, arguments), strict=True):
                if argument.kwarg_only:
                    kwargs[argument.name] = value
                else:
                    args.append(value)
            values = tuple(map(_rebuild, results))
            return _formulas[name](args, kwargs, values[0] if len(values) == 1 else values)
    except Exception as error:
        _failed.add(name)
        warn(f"the formula for {name} raised {error!r}, so that op is uncounted from now on")
        return None


native.set_formula_handler(apply_formula)
