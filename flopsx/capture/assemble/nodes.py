"""Turns rows into the nodes of modules and regions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import sub
from typing import Any

from flopsx.capture.assemble.memory import MemoryByBranch
from flopsx.capture.assemble.rows import Rows
from flopsx.capture.modules.parameters import Size
from flopsx.capture.modules.sites import Sites
from flopsx.capture.modules.tree import Tree
from flopsx.result.bulk import drafts, frozen, records
from flopsx.result.cost import PhaseCosts
from flopsx.result.node import Node


def total_node(rows: Rows, tree: Tree, held: MemoryByBranch | None) -> Node:
    branches = tree.branches
    links = {
        branch.number: [child.number for child in branch.children.values()]
        for branch in reversed(branches)
        if branch.children
    }
    owners = [place.branch.number for place in rows.columns["place"]]
    own, whole = rows.costs_by(owners, len(branches), links)
    calls = [0] * len(branches)
    for place, phase, count in rows.accounts():
        if place.is_call and phase == "forward":
            calls[place.branch.number] += count
    calls[0] = sum(calls[child] for child in links.get(0, ()))
    columns = {
        **whole,
        **_of_sizes(tree.sizes()),
        "name": [each.name for each in branches],
        "type": [each.site.type if each.site else "total" for each in branches],
        "calls": calls,
        "own": records(PhaseCosts, own),
        "children": repeat(()),
        "memory": map(held.of_branch, branches) if held else repeat(None),
        "output_shapes": [each.output_shapes for each in branches],
    }
    nodes = drafts(Node, columns)
    for parent, children in links.items():
        nodes[parent].children = tuple(map(nodes.__getitem__, children))
    return frozen(Node, nodes)[0]


def region_nodes(rows: Rows, sites: Sites) -> tuple[Node, ...]:
    regions = sites.regions.values()
    names = dict.fromkeys(region.name for region in regions if region.name)
    if not names:
        return ()
    # Work that was set aside under no name did not happen, as far as the profile goes.
    rows = rows.outside([each for each in regions if not each.name and not each.counts])
    places, count = rows.columns["place"], len(names)
    calls: Counter[str] = Counter()
    for place, phase, amount in rows.accounts():
        if place.region and phase != "recompute":
            calls[place.region.name] += amount
    # After the names come the sets of regions that rows lie in, each a part of all its names.
    sets = dict.fromkeys(place.regions for place in places)
    numbers: dict[object, int] = {owner: number for number, owner in enumerate((*names, *sets))}
    links: dict[int, set[int]] = {number: set() for number in range(count)}
    for around in sets:
        for region in around:
            if region.name:
                links[numbers[region.name]].add(numbers[around])
    _, whole = rows.costs_by((numbers[place.regions] for place in places), len(numbers), links)
    itself = (numbers.get(place.region and place.region.name, count) for place in places)
    own, _ = rows.costs_by(itself, count + 1, {})
    columns = {
        **whole,
        **_of_sizes([Size()] * count),
        "name": names,
        "type": repeat("region"),
        "calls": map(calls.__getitem__, names),
        "own": records(PhaseCosts, own),
        "children": repeat(()),
        "memory": repeat(None),
        "output_shapes": repeat(None),
    }
    return tuple(records(Node, columns))


def _of_sizes(sizes: Sequence[Size]) -> dict[str, Iterable[Any]]:
    params, trainable, stored, inactive, local = zip(*sizes, strict=True)
    return {
        "params": params,
        "trainable_params": trainable,
        "active_params": map(sub, params, inactive),
        "param_bytes": stored,
        "local_params": local,
    }
