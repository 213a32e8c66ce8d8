"""Finds each scope's place: its branch of the tree, and the regions around it."""

from dataclasses import dataclass, replace

from flopsx.capture.modules.sites import Region, Sites
from flopsx.capture.modules.tree import Branch, Tree
from flopsx.result.tables import Columns


@dataclass(slots=True)
class Place:
    branch: Branch
    regions: frozenset[Region]
    region: Region | None = None  # if the scope is a region itself
    is_call: bool = False  # False for a model that its wrapper calls, since that call is counted
    in_wrapper: bool = False
    fused_op: int | None = None  # the scope of the enclosing fused op, if that spans modules

    @property
    def is_in_steps(self) -> bool:
        return all(each.is_in_steps for each in self.regions)


def locate(scopes: Columns, sites: Sites, tree: Tree) -> dict[int, Place]:
    places = {0: Place(tree.top, frozenset())}
    outputs = sites.output_shapes.by_scope()
    links = zip(scopes["id"], scopes["parent"], scopes["kind"], scopes["site"], strict=True)
    for scope, parent, kind, number in links:
        above = places.get(parent)
        if above is None:
            continue  # made while the snapshot was being taken, and has no rows in it
        if kind == "during":
            around = places.get(number, above).regions
            places[scope] = replace(above, regions=above.regions | around, is_call=False)
        elif kind == "region" and sites.regions[number].is_fused_op:
            places[scope] = replace(above, is_call=False, fused_op=scope)
        elif kind == "region":
            region = sites.regions[number]
            places[scope] = Place(above.branch, above.regions | {region}, region)
        elif tree.is_function(site := sites.modules[number], above.branch):
            places[scope] = replace(above, is_call=False)
        else:
            branch = tree.branch_of(site, above.branch)
            is_call = not (above.in_wrapper and branch is above.branch)
            if site.is_replica and (holder := site.unwrapped().holder) and holder[0].wrapped:
                is_call = False  # DataParallel's own call is counted, on another thread
            branch.output_shapes = branch.output_shapes or outputs.get(scope)
            is_wrapper = site.wrapped is not None
            places[scope] = Place(branch, above.regions, None, is_call, is_wrapper, above.fused_op)
    return places
