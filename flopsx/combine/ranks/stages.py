"""Renames the modules of a pipeline stage whose names an earlier stage uses too."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from flopsx.storage.document import ProfileTables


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

    head = tables.head
    if memory := head.memory:
        failure, growth = memory.out_of_memory, memory.growth
        memory = replace(
            memory,
            peak_module=rename(memory.peak_module),
            growth=growth._replace(module=rename(growth.module)) if growth else None,
            out_of_memory=failure and replace(failure, module=rename(failure.module)),
        )
    unused = tuple(each._replace(name=rename(each.name)) for each in head.unused_parameters)
    slowest = tuple(replace(each, module=rename(each.module)) for each in head.slowest_steps)
    lines = head.lines and tuple(each._replace(module=rename(each.module)) for each in head.lines)
    return ProfileTables(
        replace(head, memory=memory, unused_parameters=unused, slowest_steps=slowest, lines=lines),
        {**tables.nodes, "name": tuple(map(rename, tables.nodes["name"]))},
        tables.regions,
        {**tables.ops, "module": tuple(map(rename, tables.ops["module"]))},
        {**tables.collectives, "module": tuple(map(rename, tables.collectives["module"]))},
    )
