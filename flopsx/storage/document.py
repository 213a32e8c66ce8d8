"""The layout of a saved profile, which docs/saved-profiles.md describes."""

import json
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple, get_type_hints

import msgspec

from flopsx.result.cost import Cost
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Collective
from flopsx.result.tables import COST_COLUMNS, NODE_COLUMNS, Columns, node_table, row_table

FORMAT = "flopsx-profile"
# Raise this for a change that an older reader would misread or refuse. Readers ignore a new key or
# column, but refuse a new field of a named tuple that is saved as an array.
VERSION = 2

# The type and the default of each field of a record.
Layout = dict[str, tuple[Any, Any]]


def _layout_of(kind: Any) -> Layout:
    is_row = issubclass(kind, tuple)
    defaults = kind._field_defaults if is_row else {f.name: f.default for f in fields(kind)}
    return {key: (hint, defaults.get(key, MISSING)) for key, hint in get_type_hints(kind).items()}


def _node_layout() -> Layout:
    node, cost = _layout_of(Node), _layout_of(Cost)
    layout = {"parent": (int | None, None), **{name: node[name] for name in NODE_COLUMNS}}
    for name, metric in COST_COLUMNS.items():
        layout[name] = layout[f"own.{name}"] = cost[metric.name]
    return layout


TABLES = {
    "nodes": _node_layout(),
    "regions": _node_layout(),
    "ops": _layout_of(Op),
    "collectives": _layout_of(Collective),
}
HEAD = {key: each for key, each in _layout_of(ProfileData).items() if key not in {*TABLES, "total"}}


class ProfileTables(NamedTuple):
    """A profile with its long tables as columns. `head` has the other fields and the total."""

    head: ProfileData
    nodes: Columns
    regions: Columns
    ops: Columns
    collectives: Columns


def tables_of(profile: ProfileData) -> ProfileTables:
    total = replace(profile.total, children=())
    return ProfileTables(
        replace(profile, total=total, regions=(), ops=(), collectives=()),
        node_table(profile.total),
        node_table(*profile.regions),
        row_table(Op, profile.ops),
        row_table(Collective, profile.collectives),
    )


def dumps(profile: ProfileData) -> str:
    """The text of the saved file. A column that has only its default is left out."""
    # msgspec's own encoder would refuse a name with a lone surrogate, such as that of a file.
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

    def lines(values: dict[str, Any]) -> str:
        return ",\n".join(f'"{k}":{encode(msgspec.to_builtins(v))}' for k, v in values.items())

    head = {key: getattr(profile, key) for key in HEAD}
    parts, tables = [lines({"format": FORMAT, "version": VERSION, **head})], tables_of(profile)
    for key, layout in TABLES.items():
        columns = getattr(tables, key).items()
        needed = {name: each for name, each in columns if each.count(layout[name][1]) < len(each)}
        parts.append(f'"{key}":{{\n{lines(needed)}}}')
    return "{" + ",\n".join(parts) + "}\n"
