"""Finds the numbered blocks that are built alike, and so can share a row."""

import re
from collections.abc import Hashable, Iterable, Sequence
from string import digits

from flopsx.result.grouping import grouped
from flopsx.result.node import Node

# Maps a node's id to two numbers. Alike nodes share the second, and if equal in size the first too.
Builds = dict[int, tuple[int, int]]

# The fewest blocks that fold: if they are equal, and if they differ in size, as DenseNet's do.
_FEWEST_TO_FOLD = (3, 12)


def number_builds(total: Node) -> Builds:
    numbers: dict[Hashable, int] = {}
    builds: Builds = {}
    inner: Builds = {}  # without the widths, which a module that was never called lacks
    for node in reversed(list(total.descendants())):
        names = tuple(short_name(child, node) for child in node.children)
        below = tuple(inner[id(child)] for child in node.children)
        sized = (node.type, names, below, node.forward.macs if node.params is None else node.params)
        unsized = (node.type, names, tuple(build[1] for build in below))
        # Layers of as many parameters may still map to different widths.
        is_layer = node.params and not node.children
        width = node.output_shapes[0][-1:] if is_layer and node.output_shapes else None
        of_size, of_form, of_width = (
            numbers.setdefault(each, len(numbers)) for each in (sized, unsized, (sized, width))
        )
        inner[id(node)], builds[id(node)] = (of_size, of_form), (of_width, of_form)
    return builds


def child_groups(parents: Sequence[Node], builds: Builds) -> list[tuple[str, list[Node]]]:
    """Returns the label and nodes of each row below these parents. Empty `builds` fold nothing."""
    first = parents[0]
    names = [short_name(child, first) for child in first.children]
    alone = set(range(len(names)))
    groups = []
    for strictness, fewest in enumerate(_FEWEST_TO_FOLD if builds else ()):
        kinds = {
            index: (builds[id(first.children[index])][strictness], stem)
            for index in sorted(alone)
            if (stem := names[index].rstrip(digits)) != names[index]
        }
        groups += [group for group in grouped(kinds, kinds.get).values() if len(group) >= fewest]
        alone.difference_update(*groups)
    return [
        (
            names[group[0]]
            + (f"..{_number_of(names[group[-1]])} ×{len(group)}" if len(group) > 1 else ""),
            [node.children[index] for node in parents for index in group],
        )
        for group in sorted([*groups, *([index] for index in alone)])
    ]


def _number_of(name: str) -> str:
    """Shortens the last name of a range: "Block.0..Block.11" would crowd a table."""
    return name.rpartition(".")[2]


def common_name(names: Iterable[str]) -> str:
    """Returns one name for several modules, with a * for each number in which they differ."""
    pieces = zip(*(re.split(r"([0-9]+)", name) for name in names), strict=False)
    return "".join(each[0] if len(set(each)) == 1 else "*" for each in pieces)


def short_name(node: Node, parent: Node) -> str:
    return node.name.removeprefix(f"{parent.name}.") if parent.name else node.name
