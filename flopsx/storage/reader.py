"""Reads and checks a saved profile, for both `load()` and `merge()`."""

import contextlib
from dataclasses import MISSING, replace
from typing import Any, TypedDict

import msgspec

from flopsx.result.cost import PHASES
from flopsx.result.node import SIZES
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.result.ranks import Collective
from flopsx.result.tables import module_names, nodes_in, rows_in
from flopsx.storage.document import FORMAT, HEAD, TABLES, VERSION, ProfileTables
from flopsx.storage.source import Source, limit_mb
from flopsx.storage.upgrade import from_format_1
from flopsx.storage.values import DamageError, SeenColumns, convert, convert_table, parse_json

_LIMIT_VARIABLE = "FLOPSX_MAX_PROFILE_MB"
_DEFAULT_LIMIT_MB = 256
# A node can take 30 bytes in a file and 2 kB in memory, so the limit on size bounds nodes too.
_NODES_PER_MB = 1000
# Roughly the bytes of Python objects that parsing makes for each of these characters. A profile
# makes under 10 per byte of the file, and a file of nothing but tiny values makes far more.
_OBJECT_BYTES = {b",": 40, b"[": 90, b"{": 200, b'"': 14}
_MOST_OBJECT_BYTES, _MOST_OBJECT_BYTES_PER_BYTE = 4 * 10**8, 10
# A report needs memory for each ancestor of each module. This allows one chain of 6,300 modules.
_MOST_ANCESTORS = 2 * 10**7

_UNKNOWN_IN_A_TRACE = {
    "nodes": (*SIZES, "local_params"),
    "ops": ("macs", "flops", "bytes", "masked_macs"),
}

_PARTS = dict.fromkeys(HEAD, msgspec.Raw) | dict.fromkeys(TABLES, dict[str, msgspec.Raw])
_Document = TypedDict("_Document", {"format": str, "version": int, **_PARTS}, total=False)  # type: ignore[misc]
_SPLITTER = msgspec.json.Decoder(_Document)


def read_profile(source: Source) -> ProfileData:
    tables = read_tables(source, {})
    return replace(
        tables.head,
        total=nodes_in(tables.nodes)[0],
        regions=nodes_in(tables.regions),
        ops=rows_in(Op, tables.ops),
        collectives=rows_in(Collective, tables.collectives),
    )


def read_tables(source: Source, seen: SeenColumns) -> ProfileTables:
    """Raises ValueError, with the cause, for a file that is not a valid profile."""
    name = source.name
    try:
        document = _parse(_read_bytes(source), name)
        return _tables_in(from_format_1(document) if document["version"] == 1 else document, seen)
    except DamageError as error:
        raise ValueError(f"{name} is damaged: {error}") from None
    except RecursionError:
        raise ValueError(f"{name} is damaged: its values nest too deeply") from None
    except MemoryError:
        raise ValueError(f"{name} is damaged, or too large for the memory that is left") from None


def _limit_mb() -> int:
    return limit_mb(_LIMIT_VARIABLE, _DEFAULT_LIMIT_MB)


def _read_bytes(source: Source) -> bytes:
    limit, name, parts = _limit_mb() * 10**6, source.name, [source.head]
    while not source.is_over(limit):
        if not (part := source.read(1 << 20)):
            return b"".join(parts)
        parts.append(part)
    raise ValueError(
        f"{name} is over {_limit_mb()} MB, which is too large for a flopsx profile. "
        f"If the file is a profile, raise {_LIMIT_VARIABLE}"
    )


def _parse(data: bytes, name: str) -> dict[str, Any]:
    foreign = (
        f"{name} is not a flopsx profile or a torch.profiler trace: it is not a JSON object with "
        f'"format": "{FORMAT}" or with "traceEvents"'
    )
    if not data or data.isspace():
        raise ValueError(f"{name} is empty")
    # These quick checks avoid parsing a huge file in vain. UTF-16 has zeros between the letters.
    if FORMAT.encode() not in data[:4096] and FORMAT.encode() not in data.replace(b"\0", b""):
        raise ValueError(foreign)
    if len(data) > _MOST_OBJECT_BYTES / max(_OBJECT_BYTES.values()):
        objects = sum(size * data.count(character) for character, size in _OBJECT_BYTES.items())
        if objects > max(_MOST_OBJECT_BYTES, _MOST_OBJECT_BYTES_PER_BYTE * len(data)):
            raise DamageError("it has far more values than a profile of its size")
        if not data[-4096:].rstrip(b"\0 \t\r\n").endswith(b"}"):
            raise ValueError(f"{name} is truncated or damaged: it does not end in a brace")
    try:
        document = _split(data)
    except ValueError as error:
        raise ValueError(f"{name} is truncated or damaged: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(foreign)
    if type(version := document.get("version")) is not int or version < 1:
        raise DamageError("it has no valid format version")
    if version > VERSION:
        raise ValueError(
            f"{name} is in format {version}, and this flopsx reads up to {VERSION}: upgrade flopsx"
        )
    return document


def _split(data: bytes) -> Any:
    """Splits a file of the current format into values that are still text, which is quick.

    An older, re-encoded or damaged file is parsed whole instead.
    """
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        if (document := _SPLITTER.decode(data)).get("version") == VERSION:
            return document
    return parse_json(data)


def _tables_in(document: dict[str, Any], seen: SeenColumns) -> ProfileTables:
    required = (key for key, (_, default) in HEAD.items() if default is MISSING)
    for key in ("nodes", "regions", "ops", *required):
        if key not in document:
            raise DamageError(f"{key} is missing")
    head = {key: convert(document[key], HEAD[key][0], key) for key in HEAD if key in document}
    tables = {key: convert_table(document.get(key, {}), TABLES[key], key, seen) for key in TABLES}
    _check_tree(tables["nodes"]["parent"], tables["regions"]["parent"])
    names = set(module_names(tables["nodes"]))
    if len(names) < len(tables["nodes"]["name"]):
        raise DamageError("two nodes have the same name")
    for key in ("ops", "collectives"):
        for column, known, wanted in (
            ("phase", set(PHASES), f"must be one of {PHASES}"),
            ("module", names, "is not the name of a node"),
        ):
            if not known.issuperset(values := tables[key][column]):
                index = next(at for at, value in enumerate(values) if value not in known)
                raise DamageError(f"{key}[{index}].{column} {wanted}")
    for key, columns in _UNKNOWN_IN_A_TRACE.items():
        for column in columns:
            values = tables[key][column]
            if None in values and not (head.get("trace") and values.count(None) == len(values)):
                raise DamageError(f"{key}[{values.index(None)}].{column} must be a whole number")
    if (hardware := head.get("hardware")) and not all(rate for _, rate in hardware.flops):
        raise DamageError("hardware.flops must be above 0")
    (total,) = nodes_in({name: column[:1] for name, column in tables["nodes"].items()})
    return ProfileTables(ProfileData(total, (), (), **head), **tables)


def _check_tree(parents: Any, region_parents: Any) -> None:
    if (count := len(parents) + len(region_parents)) > _NODES_PER_MB * _limit_mb():
        raise DamageError(f"it has {count:,} nodes. If that is right, raise {_LIMIT_VARIABLE}")
    if not parents or parents[0] is not None or set(region_parents) - {None}:
        raise DamageError(
            "nodes must begin with the total, and the total and regions have no parent"
        )
    depths = [0]
    for index, parent in enumerate(parents[1:], 1):
        if parent is None or parent >= index:
            raise DamageError(f"nodes[{index}].parent must be the index of an earlier node")
        depths.append(depths[parent] + 1)
    if sum(depths) > _MOST_ANCESTORS:
        raise DamageError(
            f"its modules nest {max(depths):,} deep, which is far deeper than any model"
        )
