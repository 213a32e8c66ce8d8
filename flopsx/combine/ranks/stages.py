"""Renames the modules of a pipeline stage whose names an earlier stage uses too."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from flopsx.result.grouping import grouped
from flopsx.storage.document import ProfileTables
from flopsx.units import block_pattern

_Row = TypeVar("_Row", bound=Any)


def block_of(name: str) -> str:
    """The outermost numbered block around a module, or else the module itself."""
    parts = name.split(".")
    end = next((at for at, part in enumerate(parts, 1) if part.isdecimal()), len(parts))
    return ".".join(parts[:end])


def renamed(tables: ProfileTables, blocks: Mapping[str, str]) -> ProfileTables:
    """`blocks` has the new names of modules. Their descendants and parameters follow them."""

    @functools.cache
    def rename(name: Any) -> Any:
        parts = name.split(".") if name else []
        for end in range(1, len(parts) + 1):
            if block := blocks.get(".".join(parts[:end])):
                return ".".join([block, *parts[end:]])
        return name

    def rows(old: Iterable[_Row]) -> tuple[_Row, ...]:
        return tuple(each._replace(module=rename(each.module)) for each in old)

    head = tables.head
    if memory := head.memory:
        if failure := memory.out_of_memory:
            holders = tuple((rename(name), size) for name, size in failure.holders)
            failure = replace(failure, module=rename(failure.module), holders=holders)
        growth = memory.growth and memory.growth._replace(module=rename(memory.growth.module))
        peak = rename(memory.peak_module)
        memory = replace(memory, peak_module=peak, growth=growth, out_of_memory=failure)
    if warm_up := head.warm_up:
        step = replace(warm_up.step, module=rename(warm_up.step.module))
        excesses, lines = rows(warm_up.excesses), rows(warm_up.lines)
        warm_up = replace(warm_up, step=step, excesses=excesses, lines=lines)
    # An op's line is stored once for all numbered blocks, of which only some may get new names.
    like = grouped(dict.fromkeys(tables.ops["module"]), block_pattern)
    op_lines = {
        each._replace(module=block_pattern(rename(name))): None
        for each in head.op_lines
        for name in like.get(each.module, ())
    }
    return ProfileTables(
        replace(
            head,
            memory=memory,
            warm_up=warm_up,
            unused_parameters=tuple(
                x._replace(name=rename(x.name)) for x in head.unused_parameters
            ),
            slowest_steps=tuple(replace(x, module=rename(x.module)) for x in head.slowest_steps),
            lines=head.lines and rows(head.lines),
            op_lines=tuple(op_lines),
        ),
        {**tables.nodes, "name": tuple(map(rename, tables.nodes["name"]))},
        tables.regions,
        {**tables.ops, "module": tuple(map(rename, tables.ops["module"]))},
        {**tables.collectives, "module": tuple(map(rename, tables.collectives["module"]))},
    )
