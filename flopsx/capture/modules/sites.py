"""The modules and regions that a recording has met, by the numbers that the extension uses.

A module's record is its site. Modules are held weakly. When one is freed, the next equal module in
the same position takes over its site, so a program that keeps making modules does not grow the
profile.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from torch import nn
from torch.fx import GraphModule
from torch.jit import ScriptModule

from flopsx.capture.modules import experts, sharding
from flopsx.capture.modules.classes import for_each_class
from flopsx.capture.modules.contents import children_of, is_replica, parameters_of, replica_group_of
from flopsx.capture.modules.parameters import Weight, read_weights, shape_of, size_of
from flopsx.capture.modules.scripted import hidden_ops
from flopsx.capture.native import native
from flopsx.capture.probe.heap import instances_of
from flopsx.capture.warning import warn

# Wrappers by class name, so that none has to be imported, with the attribute that holds the model.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_VACANCY_TRIES = 4
# Beyond this many unequal modules in one position, further ones share a site.
_MOST_VARIANTS = 256
_REPLICA = "<replica>"  # stands for the attribute in a replica's position
# How many of a caller's newest children are searched for a new module. A refresh finds any others.
_NEWEST_CHILDREN = 32

_Result = TypeVar("_Result")


@dataclass(eq=False, slots=True)
class Region:
    """An unnamed region has no node in the profile."""

    name: str
    is_in_steps: bool = True
    declares_cost: bool = False
    is_fused_op: bool = False  # it encloses the modules that share one fused op's time


@dataclass(eq=False, slots=True)
class Site:
    """A module as it was last seen.

    `owner` and `attribute` say where it was first found. For a module that was first met when it
    was called, they are its caller, if any, and None. `holder` is its first parent and attribute.
    """

    id: int
    module: "weakref.ref[nn.Module]"
    address: int  # the module's id()
    type: str
    owner: "Site | None"
    attribute: str | None
    holder: "tuple[Site, str] | None" = None
    is_shared: bool = False
    children: dict[str, "Site"] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    wrapped: "Site | None" = None  # the model inside a wrapper such as DDP, or a replica's original
    is_unrouted: bool = False  # it has experts, and does not say how many of them a token uses

    @property
    def is_bare(self) -> bool:
        return not self.weights and not self.children

    @property
    def is_replica(self) -> bool:
        return self.attribute == _REPLICA

    def has_one_place(self) -> bool:
        """Whether the module's node is the same whichever module calls it."""
        if self.wrapped or (self.is_bare and self.holder is None):
            return False
        if self.holder and self.holder[0].wrapped:
            return False
        site, climbed = self, {self}
        while site.holder and not site.is_shared:
            site = site.holder[0]
            if site in climbed:
                break
            climbed.add(site)
        return not site.is_shared

    def unwrapped(self) -> "Site":
        site = self
        while site.wrapped is not None:
            site = site.wrapped
        return site


_Position = tuple[Site | None, str | None, str]  # the owner, the attribute and the type


class Sites:
    def __init__(self, on_read: Callable[[Site, nn.Module], None]) -> None:
        """`on_read` is called for each new site with parameters, and for all at a refresh."""
        self._on_read = on_read
        self._told: set[Site] = set()
        self.modules: dict[int, Site] = {}
        self.regions: dict[int, Region] = {}
        self.output_shapes = native.OutputShapes()
        self.lock = threading.RLock()
        self.has_sharded = self.has_frozen = False
        self.hidden_ops: set[str] = set()
        self._region_ids: dict[tuple[str, bool], int] = {}
        self._fused_ids: dict[object, int] = {}
        self._by_address: dict[int, Site] = {}
        self._first_at: dict[_Position, Site] = {}
        self._variants: dict[_Position, dict[int, list[Site]]] = {}  # by the hash of the outline
        self._originals: dict[int, Site] = {}  # by family
        self._unreadable: set[str] = set()
        self._weights: dict[int, Weight] = {}

    def locked(self, function: Callable[[], _Result]) -> _Result:
        return native.call_locked(self.lock, function)

    def of_region(self, name: str, is_in_steps: bool = True) -> int:
        key = (name, is_in_steps)
        return self._region_ids.get(key) or self.locked(
            lambda: (
                self._region_ids.get(key)
                or self._region_ids.setdefault(key, self._add_region(Region(name, is_in_steps)))
            )
        )

    def of_excluded(self, name: str) -> int:
        return self.of_region(name, is_in_steps=False)

    def of_fused_op(self, key: object) -> int:
        if key not in self._fused_ids:
            self._fused_ids[key] = self.locked(
                lambda: self._add_region(Region("", is_fused_op=True))
            )
        return self._fused_ids[key]

    def new_provisional_region(self) -> int:
        """Return a region for work that may later turn out to belong to a step."""
        return self.locked(lambda: self._add_region(Region("", is_in_steps=False)))

    def _add_region(self, region: Region) -> int:
        self.regions[len(self.regions) + 1] = region
        return len(self.regions)

    def of_module(self, module: nn.Module, caller_id: int = 0) -> Site:
        return self.locked(lambda: self.known(module) or self._meet(module, caller_id))

    def refresh(self) -> None:
        """Read the children and parameters of every living module again."""
        self._told.clear()
        self.locked(lambda: self._read(list(self.modules.values())))

    def known(self, module: object) -> Site | None:
        site = self._by_address.get(id(module))
        return site if site is not None and site.module() is module else None

    def _meet(self, module: nn.Module, caller_id: int) -> Site:
        if is_replica(module) and (original := self._original_of(module)):
            replica = self._place(module, original, _REPLICA)
            replica.wrapped = original
            return replica
        caller = self.modules.get(caller_id)
        caller = caller.wrapped if caller and caller.is_replica else caller
        if caller and (parent := caller.module()) is not None:
            newest = islice(reversed(children_of(parent).items()), _NEWEST_CHILDREN)
            for attribute, child in reversed(list(newest)):
                if child is not None and not self.known(child):
                    caller.children[attribute] = self._place(child, caller, attribute)
                    self._read([caller.children[attribute]])
        if site := self.known(module):
            return site
        site = self._place(module, caller, None)
        self._read([site])
        return site

    def _original_of(self, replica: nn.Module) -> Site | None:
        family = replica_group_of(replica)

        def is_original(module: nn.Module | None) -> bool:
            return (
                module is not None and replica_group_of(module) == family and not is_replica(module)
            )

        if (site := self._originals.get(family)) and is_original(site.module()):
            return site
        alive = ((site, site.module()) for site in self.modules.values() if not site.is_replica)
        self._originals = {replica_group_of(each): site for site, each in alive if each is not None}
        if family in self._originals or isinstance(replica, GraphModule):  # whose copy is deep
            return self._originals.get(family)
        # The program has not called the model itself. This finds all of its modules at once.
        original = next(filter(is_original, instances_of(type(replica))), None)
        return None if original is None else self._meet(original, 0)

    def _place(self, module: nn.Module, owner: Site | None, attribute: str | None) -> Site:
        key = (owner, attribute, type(module).__name__)
        position = self._equals_of(module, key) if key in self._first_at else []
        for _ in position[:_VACANCY_TRIES]:
            site = position.pop(0)
            position.append(site)
            if site.module() is None:
                if self._by_address.get(site.address) is site:
                    del self._by_address[site.address]
                site.module, site.address = weakref.ref(module), id(module)
                break
        else:
            number, kind = len(self.modules) + 1, type(module).__name__
            site = Site(number, weakref.ref(module), id(module), kind, owner, attribute)
            self.modules[site.id] = site
            position.append(site)
            self._first_at.setdefault(key, site)
        self._by_address[site.address] = site
        return site

    def _equals_of(self, module: nn.Module, key: _Position) -> list[Site]:
        """Return the sites of equal modules here. Outlines are made only once there are two."""
        if key not in self._variants:
            self._variants[key] = {_recorded_outline(self._first_at[key]): [self._first_at[key]]}
        variants = self._variants[key]
        outline = (
            hash(()) if key[1] == _REPLICA else native.call_muted(lambda: self._outline(module))
        )
        is_full = len(variants) >= _MOST_VARIANTS and outline not in variants
        return variants.setdefault(0 if is_full else outline, [])

    def _outline(self, root: nn.Module) -> int:
        """Hash the names, types and sizes of what a new module brings with it."""
        parts: list[object] = []
        pending, met = [root], {id(root)}
        while pending:
            module = pending.pop()
            for name, each in parameters_of(module).items():
                if each is not None:
                    parts.append((name, size_of(each)[:3], tuple(shape_of(each))))
            for name, child in children_of(module).items():
                if child is not None and id(child) not in met and not self.known(child):
                    met.add(id(child))
                    parts.append((name, type(child).__name__))
                    pending.append(child)
        return hash(tuple(parts))

    def _read(self, pending: list[Site]) -> None:
        """Read these sites and any new modules below them. Unpacking a weight may run ops."""
        native.call_muted(lambda: self._read_muted(pending))

    def _read_muted(self, pending: list[Site]) -> None:
        mixtures: list[Site] = []  # possible ones
        sharded: list[tuple[Site, nn.Module]] = []
        while pending:
            site = pending.pop()
            module = site.module()
            if module is None or site.is_replica:
                continue
            site.type = type(module).__name__
            if site.type.startswith(sharding.PREFIXES):
                site.type = sharding.original_class(module).__name__
                sharded += [(site, module)] if sharding.is_sharded(module) else []
            if site.type == "RecursiveScriptModule" and not hasattr(module, "training"):
                self.has_frozen = True
            if site.children or children_of(module):
                pending += self._read_children(site, module)
                if experts.has_usual_children(site.children):
                    mixtures.append(site)
            if experts.states_counts(module):
                mixtures += [site, site.holder[0]] if site.holder else [site]
            try:
                if isinstance(module, ScriptModule):
                    self.hidden_ops |= hidden_ops(module)
                site.weights = read_weights(module, self._weights, site.weights)
                if site.weights and site not in self._told:
                    self._told.add(site)
                    self._on_read(site, module)
            except Exception as error:
                self._warn_unreadable(site, error)
        for site, module in sharded:
            self._read_sharded(site, module)
        try:
            experts.mark_inactive(each for each in mixtures if not each.wrapped)
        except Exception as error:
            warn(f"all experts count as active: {error!r}")

    def _read_children(self, site: Site, module: nn.Module) -> list[Site]:
        """Update the site's children, and return those that are new."""
        children, new = {}, []
        for attribute, child in list(children_of(module).items()):
            if child is None:
                continue
            known = self.known(child)
            held = children[attribute] = known or self._place(child, site, attribute)
            if known is None:
                new.append(held)
            if held.holder is None:
                held.holder = (site, attribute)
            elif held.holder != (site, attribute):
                held.is_shared = True
        site.children = children
        site.wrapped = children.get(_wrapped_attribute(type(module)))
        return new

    def _read_sharded(self, site: Site, module: nn.Module) -> None:
        """Count the original parameters that FSDP manages, in place of its flat or sharded ones."""
        self.has_sharded = True
        try:
            for holder, attribute, weight in sharding.managed_weights(module):
                if held := self.known(holder):
                    held.weights[attribute] = weight
            if site.wrapped:
                site.wrapped.weights.pop(sharding.FLAT_PARAMETER, None)
        except Exception as error:
            self._warn_unreadable(site, error)

    def _warn_unreadable(self, site: Site, error: Exception) -> None:
        if site.type not in self._unreadable:
            self._unreadable.add(site.type)
            warn(f"the parameters of {site.type} are not counted: {error!r}")


def _recorded_outline(root: Site) -> int:
    """Return what `Sites._outline()` would for a module that may have been freed."""
    parts: list[object] = []
    pending = [root]
    while pending:
        site = pending.pop()
        weights = site.weights.items()
        parts += ((name, each.size[:3], tuple(each.shape)) for name, each in weights if each.holder)
        for name, child in site.children.items():
            if child.owner is site and child.attribute == name:
                parts.append((name, child.type))
                pending.append(child)
    return hash(tuple(parts))


@for_each_class
def _wrapped_attribute(kind: type) -> str:
    return next(filter(None, (_WRAPPERS.get(base.__name__) for base in kind.__mro__)), "")
