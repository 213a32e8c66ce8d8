"""Arranges sites into the tree of `named_modules()`, and finds the branch for each call."""

import functools
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from flopsx.capture.modules.parameters import Size
from flopsx.capture.modules.sites import Site
from flopsx.result.op import Shapes


@dataclass(eq=False, slots=True)
class Branch:
    """One path to a module. A shared module has a branch for each parent that called it."""

    number: int
    site: Site | None
    name: str
    module: str | None  # the name as an op gives it: None for the top, which is no module
    parent: "Branch | None"
    is_removed: bool = False  # from its model, during the profile
    output_shapes: Shapes | None = None
    children: dict[str, "Branch"] = field(default_factory=dict)


class Tree:
    def __init__(self, sites: Collection[Site], model: Site | None) -> None:
        self.top = Branch(0, None, "total", None, None)
        self.branches = [self.top]  # by number, and so parents before their children
        self._first: dict[Site, Branch] = {}
        self._holders: dict[Site, list[tuple[Site, str]]] = {}
        self._unlisted: list[Site] = []  # not yet in `_holders`, which only shared modules need
        self._names: set[str] = set()
        self._numbers: dict[tuple[Branch, str], int] = {}
        self._steps_down: dict[Site, dict[Site, tuple[str, Site]]] = {}
        self._called: dict[tuple[Branch, Site], Branch] = {}

        if model:
            self._grow(model.unwrapped(), self.top, "")
        # The given model keeps its names and its costs, even if another module holds it.
        self._given = set(self._first)
        self._held_by = {
            child.unwrapped(): site
            for site in sites
            if not site.wrapped
            for child in site.children.values()
        }
        loose = dict.fromkeys(site.unwrapped() for site in sites if site.owner is None)
        loose = {site: None for site in loose if not self.is_function(site, self.top)}
        roots = [site for site in loose if site not in self._held_by and site not in self._first]
        main = [root for root in roots if any(site.weights for site in descendants(root))] or roots
        if model is None and len(main) == 1:
            self._grow(main[0], self.top, "")
        for site in roots:
            self._first_branch(site)

    def is_function(self, site: Site, caller: Branch) -> bool:
        """Whether a module counts as its caller's own work, as a loss made on the spot does.

        Such a module holds nothing, and no model holds it. Outside any module it still gets a node,
        unless torch.compile made it.
        """
        loose = site.attribute is None and site not in self._held_by and site not in self._given
        return loose and site.is_bare and (caller is not self.top or site.type == "GraphModule")

    def branch_of(self, site: Site, caller: Branch) -> Branch:
        """Return a call's branch. That of a shared module is the one nearest to the caller."""
        first = self._first.get(site) or self._first_branch(site := site.unwrapped())
        if first.parent is caller or caller is self.top:
            return first
        if (caller, site) not in self._called:
            self._called[caller, site] = self._path_from(caller, site) or first
        return self._called[caller, site]

    def _bottom_up(self) -> list[Branch]:
        """Return the branches with children before parents, and siblings in their order."""
        order = []
        pending = [self.top]
        while pending:
            order.append(pending.pop())
            pending += order[-1].children.values()
        return order[::-1]

    def sizes(self) -> list[Size]:
        """Sum the parameters under each of the `branches`. A tied parameter counts once."""
        weights: list[dict[object, Size]] = [{}] * len(self.branches)
        sizes = [Size()] * len(self.branches)
        sum_of = functools.cache(_sum_of)  # layers repeat
        for branch in self._bottom_up():
            site = None if branch.is_removed else branch.site
            if not (branch.children or (site and (site.weights or site.children))):
                continue
            found = weights[branch.number] = {}
            for weight in site.weights.values() if site else ():
                found[weight] = weight.size
            if branch.children:
                for child in branch.children.values():
                    found |= weights[child.number]
            if site and site.children:
                for attribute, shared in site.children.items():
                    if attribute not in branch.children:
                        found |= weights[self._first[shared.unwrapped()].number]
            if found:
                sizes[branch.number] = sum_of(*found.values())
        return sizes

    def removed_with_weights(self) -> list[Branch]:
        """Return the removed modules that had a parameter which no remaining module holds."""
        removed = {site: branch for site, branch in self._first.items() if branch.is_removed}
        others = (site for site in self._first if site not in removed) if removed else ()
        kept = {weight for site in others for weight in site.weights.values()}
        return [
            each for site, each in removed.items() if not kept.issuperset(site.weights.values())
        ]

    def parameter_names(self) -> dict[tuple[Site, str], tuple[int, str, int]]:
        """Map each (site, attribute) to its position in `named_parameters()`, name and size."""
        names: dict[tuple[Site, str], tuple[int, str, int]] = {}
        for site, branch in self._first.items():
            for attribute, weight in site.weights.items():
                name = _join(branch.name, attribute)
                names[site, attribute] = (len(names), name, weight.size.params)
        return names

    def _attach(self, site: Site, parent: Branch, label: str) -> Branch:
        stem = label
        prefix = "" if parent is self.top else parent.name
        while (name := _join(prefix, label)) in self._names or label in parent.children:
            number = self._numbers[parent, stem] = self._numbers.get((parent, stem), 1) + 1
            label = f"{stem}#{number}"
        branch = Branch(len(self.branches), site, name, name, parent, parent.is_removed)
        parent.children[label] = branch
        self.branches.append(branch)
        self._names.add(name)
        return branch

    def _grow(self, root: Site, parent: Branch, label: str, is_removed: bool = False) -> None:
        pending = [(root, parent, label)]
        while pending:
            site, parent, label = pending.pop()
            if site in self._first:
                continue
            branch = self._first[site] = self._attach(site, parent, label)
            branch.is_removed |= is_removed
            self._unlisted.append(site)
            for name, child in reversed(site.children.items()) if site.children else ():
                pending.append((child.unwrapped(), branch, name))

    def _first_branch(self, site: Site) -> Branch:
        """A module that no model holds goes under its first caller or its former parent."""
        if site not in self._first:
            root, climbed = site, set()
            while root in self._held_by and root not in climbed:
                climbed.add(root)
                root = self._held_by[root]
            owner = root.owner.unwrapped() if root.owner else None
            if owner is None or owner is root or owner in climbed or owner in descendants(root):
                parent, label = self.top, root.type
            else:
                parent, label = self._first_branch(owner), root.attribute or f"<{root.type}>"
            twin = parent.children.get(label)  # losses of one type share a node
            alike = twin and twin.site
            if twin and alike and alike.type == root.type and alike.is_bare and root.is_bare:
                self._first[root] = twin
            else:
                is_removed = root.attribute is not None and parent is not self.top
                self._grow(root, parent, label, is_removed)
        return self._first[site]

    def _steps_down_to(self, site: Site) -> dict[Site, tuple[str, Site]]:
        """Map each module above the site to the attribute and the child that lead down to it."""
        for holder in self._unlisted:
            for attribute, child in holder.children.items():
                self._holders.setdefault(child.unwrapped(), []).append((holder, attribute))
                self._steps_down.clear()
        self._unlisted.clear()
        if site in self._steps_down:
            return self._steps_down[site]

        steps_down = self._steps_down[site] = {}
        pending = deque([site])
        while pending:
            child = pending.popleft()
            for holder, attribute in self._holders.get(child, ()):
                foreign = child in self._given and holder not in self._given
                if holder not in steps_down and holder is not site and not foreign:
                    steps_down[holder] = (attribute, child)
                    pending.append(holder)
        return steps_down

    def _path_from(self, caller: Branch, site: Site) -> Branch | None:
        steps_down = self._steps_down_to(site)
        branch: Branch | None = caller
        while branch and branch.site is not site and branch.site not in steps_down:
            branch = branch.parent
        while branch and branch.site and branch.site is not site:
            attribute, child = steps_down[branch.site]
            branch = branch.children.get(attribute) or self._attach(child, branch, attribute)
        return branch


def _sum_of(*sizes: Size) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def _join(prefix: str, label: str) -> str:
    return f"{prefix}.{label}" if prefix else label


def descendants(root: Site) -> Iterator[Site]:
    """Yield the site and all sites below it, each once."""
    pending, seen = [root], {root}
    while pending:
        site = pending.pop()
        yield site
        new = [child for child in site.children.values() if child not in seen]
        seen.update(new)
        pending += new
