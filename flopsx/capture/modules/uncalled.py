"""Tells a module that never ran from one whose weights may have been used without a call."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from torch import nn

from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.modules.parameters import shape_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native

# A use of these layers' weights is a product, whose row has their shape.
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_OUTSIDE = 0  # no site has this number


class Activity:
    """The calls and ops of each module. `trained` has the sites whose weights got gradients."""

    def __init__(self, recording: native.Recording, trained: Collection[Site]) -> None:
        scopes, rows = native.Snapshot(recording).columns()
        innermost = {0: _OUTSIDE}
        links = (scopes[name] for name in ("id", "parent", "kind", "site"))
        for scope, parent, kind, site in zip(*links, strict=True):
            innermost[scope] = site if kind == "module" else innermost.get(parent, _OUTSIDE)

        self._ran = set(innermost.values())
        self._operands: defaultdict[int, set[tuple[int, ...]]] = defaultdict(set)
        self._with_ops = set()
        columns = (rows[name] for name in ("scope", "phase", "name", "shapes"))
        for scope, phase, name, shapes in zip(*columns, strict=True):
            if name is not None and phase == "forward":
                number = innermost.get(scope, _OUTSIDE)
                self._with_ops.add(number)
                self._operands[number].update(tuple(sorted(shape)) for shape in shapes or ())

        # For each module with trained weights below it: whether any of their holders was called.
        self._calls_seen: dict[Site, bool] = {}
        for site in trained:
            for owner in _owners(site):
                self._calls_seen[owner] = self._calls_seen.get(owner) or site.id in self._ran

    def never_ran(self, site: Site) -> bool:
        if site.id in self._ran:
            return False
        owners = list(_owners(site))
        # An exported or scripted model trains its modules' weights without calling any of them.
        if not next((self._calls_seen[each] for each in owners if each in self._calls_seen), True):
            return False
        module = site.module()
        weight = parameters_of(module).get("weight") if isinstance(module, _LAYERS) else None
        if weight is None or nn.parameter.is_lazy(weight):
            return not any(owner.id in self._with_ops for owner in owners)
        shape = tuple(sorted(shape_of(weight)))
        users = (_OUTSIDE, *(owner.id for owner in owners))
        return not any(shape in self._operands[user] for user in users)


def _owners(site: Site) -> Iterator[Site]:
    while site.owner is not None:
        site = site.owner
        yield site


def with_owners(sites: Collection[Site]) -> set[Site]:
    return {each for site in sites for each in (site, *_owners(site))}
