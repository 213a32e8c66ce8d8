"""Names the modules of a trace, which has their classes and the order of their calls."""

from collections import Counter
from typing import NamedTuple

from flopsx.traces.accounts import Module

# A live profile leaves these out of its names too.
_WRAPPERS = {
    *("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel"),
    *("OptimizedModule", "CheckpointWrapper", "OffloadWrapper"),
}
_MOST_DISTINCT_LEAVES = 8


class Named(NamedTuple):
    """A node of the tree. `modules` are its own and then the wrappers around it."""

    name: str
    parent: int | None
    modules: list[Module]


def name_modules(top: Module) -> list[Named]:
    """Returns the total and then the modules, each before its children.

    Blocks of one class are "Block.0", "Block.1" and so on, so that reports treat them as alike.
    A few leaves of one class, such as attention's projections, are "Linear_0" and so on.
    """
    named = [Named("total", None, [top])]
    roots = [_unwrapped(each) for each in top.children]
    models = [each for each in roots if each[0].children] or roots
    model = models[0] if len(models) == 1 else None
    pending = [(name, 0, each) for name, each in _labelled(roots, model)][::-1]
    taken = {"total"}
    while pending:
        name, parent, modules = pending.pop()
        stem, number = name, 1
        while name in taken:
            name = f"{stem}#{(number := number + 1)}"
        taken.add(name)
        children = _labelled([_unwrapped(each) for each in modules[0].children], None)
        pending += [(f"{name}.{own}" if name else own, len(named), each) for own, each in children][
            ::-1
        ]
        named.append(Named(name, parent, modules))
    return named


def _unwrapped(module: Module) -> list[Module]:
    modules = [module]
    while modules[0].type in _WRAPPERS and len(modules[0].children) == 1:
        modules.insert(0, modules[0].children[0])
    return modules


def _labelled(
    siblings: list[list[Module]], model: list[Module] | None
) -> list[tuple[str, list[Module]]]:
    counts = Counter(each[0].type for each in siblings if each is not model)
    blocks = {each[0].type for each in siblings if each[0].children}
    seen: Counter[str] = Counter()
    labelled: list[tuple[str, list[Module]]] = []
    for each in siblings:
        if each is model:
            labelled.insert(0, ("", each))
            continue
        label = kind = each[0].type
        if counts[kind] > 1:
            are_alike = kind in blocks or counts[kind] > _MOST_DISTINCT_LEAVES
            label += f"{'.' if are_alike else '_'}{seen[kind]}"
        seen[kind] += 1
        labelled.append((label or "unnamed", each))
    return labelled
