"""Rewrites a parsed file of format 1 in the layout of format 2."""

import json
from dataclasses import MISSING, is_dataclass
from functools import cache
from importlib.resources import files
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from flopsx.result.caveat import PLAIN
from flopsx.result.cost import PHASES
from flopsx.result.parts.unused import NEVER_RAN, SOME_STEPS
from flopsx.storage.document import HEAD, TABLES, Layout
from flopsx.storage.values import DamageError, convert

_Record = dict[str, Any]
_COLLECTIVE_KEY = ("name", "module", "phase", "group_size")


def from_format_1(old: _Record) -> _Record:
    try:
        _upgrade_records(old)
        head = {key: _as_arrays(old[key], HEAD[key][0], key) for key in HEAD if key in old}
        return head | {key: _as_columns(old[key], TABLES[key], key) for key in TABLES}
    except KeyError as error:
        raise DamageError(f"{error.args[0]} is missing") from None
    except (AttributeError, OverflowError, TypeError) as error:
        raise DamageError(f"a value has the wrong type for format 1: {error}") from None


def _upgrade_records(old: _Record) -> None:
    old |= {key: [] for key in ("collectives", "caveats", "transfers") if key not in old}
    for key in (*TABLES, "unused_parameters", "caveats", "transfers"):
        convert(old[key], list[_Record], key)
    plan, peaks, hardware = old.get("plan") or {}, old.get("peaks"), old.get("hardware") or {}
    for op in (*old["ops"], *plan.get("prefill_ops", ()), *plan.get("decode_ops", ())):
        op["family"] = _family_of(op)
    for node in (*old["nodes"], *old["regions"]):
        for prefix, costs in (("", node), ("own.", node.get("own") or node)):
            for phase in PHASES:
                node |= {f"{prefix}{phase}.{name}": value for name, value in costs[phase].items()}
    for each in old["unused_parameters"]:
        # Early releases gave this reason also for a module that ran in some steps.
        if each.get("steps_used") and each.get("reason") == NEVER_RAN:
            each["reason"] = SOME_STEPS

    known = {each["text"]: each for each in old["caveats"]}
    notes = convert(old["notes"], list[str], "notes")
    plain = {"kind": PLAIN, "count": None, "subject": None}
    old["caveats"] = [known.get(note) or {**plain, "text": note} for note in notes]
    # The milliseconds of recompiling were the count of a caveat.
    times = (each["count"] or 0 for each in known.values() if each["kind"] == "recompile time")
    old["recompile_seconds"] = sum(times) / 1e3

    rows = {tuple(map(row.get, _COLLECTIVE_KEY)): row for row in old["collectives"]}
    for transfer in old["transfers"]:
        if (row := rows.get(tuple(map(transfer.get, _COLLECTIVE_KEY)))) is None:
            raise DamageError("transfers has a row that collectives lacks")
        row.update(transfer)

    for curve in hardware.get("curves", ()):
        curve["benchmark"] = curve["family"]
    has_queue = old.get("environment", {}).get("device_type") != "cpu"
    old["hardware"] = peaks and {"has_queue": has_queue, **hardware, **peaks}


def _family_of(op: _Record) -> str | None:
    """Format 1 has no families, and the cost rules need torch, so a data file lists them."""
    name = str(op.get("name"))
    if family := _families().get(name) or _families().get(name.removesuffix("_")):
        return family
    if name.startswith("inductor::"):
        found = (kind for kind in ("attention", "convolution") if kind in name)
        return next(found, "product") if op.get("macs") else "fused"
    if name.startswith("region::"):
        return "declared"
    has_formula = op.get("accuracy") != "uncounted" and not name.startswith(("graph::", "kernel::"))
    return "custom" if has_formula else None


@cache
def _families() -> dict[str, str]:
    table = json.loads(files("flopsx.storage").joinpath("format_1_families.json").read_bytes())
    return {name: family for family, names in table.items() for name in names}


def _as_columns(records: list[_Record], layout: Layout, key: str) -> dict[str, list[Any]]:
    present = set().union(*records)
    table = {n: [each.get(n, layout[n][1]) for each in records] for n in layout if n in present}
    for name, column in table.items():
        if MISSING in column:
            raise DamageError(f"{key}[{column.index(MISSING)}].{name} is missing")
    return table


def _as_arrays(value: Any, kind: Any, path: str) -> Any:
    """Format 1 has an object for each named tuple, where msgspec reads an array."""
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if isinstance(value, list) and get_origin(kind) is tuple and value and type(value[0]) is dict:
        return [_as_arrays(each, get_args(kind)[0], f"{path}[{n}]") for n, each in enumerate(value)]
    if not isinstance(value, dict) or not (is_dataclass(kind) or hasattr(kind, "_fields")):
        return value
    known = _hints(kind).items()
    record = {n: _as_arrays(value[n], hint, f"{path}.{n}") for n, hint in known if n in value}
    if is_dataclass(kind):
        return record
    if missing := [n for n in kind._fields if n not in record and n not in kind._field_defaults]:
        raise DamageError(f"{path}.{missing[0]} is missing")
    return list(kind(**record))


_hints = cache(get_type_hints)
