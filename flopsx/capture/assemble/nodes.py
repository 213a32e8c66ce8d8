"""Turns rows into the nodes of modules and regions."""

from collections import Counter
from collections.abc import Sequence
from operator import sub

from flopsx.capture.assemble.rows import Rows
from flopsx.capture.modules.parameters import Size
from flopsx.capture.modules.sites import Sites
from flopsx.capture.modules.tree import Tree
from flopsx.result.metrics import add_up
from flopsx.result.node import Node
from flopsx.result.tables import Columns, nodes_in, tree_of


def total_node(rows: Rows, tree: Tree, more: Columns) -> Node:
    """Return the root of the module tree. `more` has further fields, by branch."""
    branches = tree.branches
    own = rows.costs_by([place.branch.number for place in rows.columns["place"]], len(branches))
    calls = [0] * len(branches)
    for place, phase, count in rows.accounts():
        if place.is_call and phase == "forward":
            calls[place.branch.number] += count
    calls[0] = sum(calls[model.number] for model in tree.top.children.values())
    return tree_of(
        {
            **{f"own.{name}": column for name, column in own.items()},
            **_size_columns(tree.sizes()),
            "name": [each.name for each in branches],
            "parent": [each.parent and each.parent.number for each in branches],
            "type": [each.site.type if each.site else "total" for each in branches],
            "calls": calls,
            "memory": [None] * len(branches),
            "output_shapes": [each.output_shapes for each in branches],
            "fingerprints": [()] * len(branches),
            **more,
        }
    )


def region_nodes(rows: Rows, sites: Sites) -> tuple[Node, ...]:
    regions = sites.regions.values()
    names = {name: at for at, name in enumerate({r.name: None for r in regions if r.name})}
    if not names:
        return ()
    # Work that was excluded under no name is in no figure at all.
    rows = rows.outside([each for each in regions if not each.name and not each.is_in_steps])
    places, count = rows.columns["place"], len(names)
    calls: Counter[str] = Counter()
    for place, phase, amount in rows.accounts():
        if place.region and phase != "recompute":
            calls[place.region.name] += amount
    # Rows are summed by the set of regions that enclose them. A set counts for each of its regions.
    sets = {around: at for at, around in enumerate({place.regions: None for place in places})}
    by_set = rows.costs_by((sets[place.regions] for place in places), len(sets) + 1)
    parts = {name: {len(sets)} for name in names}  # the last has no rows, and so an empty cost
    for around, at in sets.items():
        for name in (region.name for region in around if region.name):
            parts[name].add(at)
    itself = (names.get(place.region.name if place.region else "", count) for place in places)
    return nodes_in(
        {
            **{
                n: [add_up([sums[at] for at in each]) for each in parts.values()]
                for n, sums in by_set.items()
            },
            **{f"own.{n}": sums[:-1] for n, sums in rows.costs_by(itself, count + 1).items()},
            **_size_columns([Size()] * count),
            **dict.fromkeys(("parent", "memory", "output_shapes"), [None] * count),
            "fingerprints": [()] * count,
            "name": list(names),
            "type": ["region"] * count,
            "calls": [calls[name] for name in names],
        }
    )


def _size_columns(sizes: Sequence[Size]) -> dict[str, Sequence[int]]:
    params, trainable, stored, inactive, local = zip(*sizes, strict=True)
    return {
        "params": params,
        "trainable_params": trainable,
        "active_params": list(map(sub, params, map(round, inactive))),
        "param_bytes": stored,
        "local_params": local,
    }
