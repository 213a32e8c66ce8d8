"""A profile as DeepSpeed's interface sees it: one model, and its forward figures by module."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from flopsx.facade import Profile
from flopsx.result.cost import Cost
from flopsx.result.metrics import clock_of
from flopsx.result.node import Node

Ignored = tuple[type[nn.Module] | nn.Module, ...]


@dataclass(frozen=True, slots=True)
class Figures:
    """A module's forward figures, with its children's. `module` is None if the model lacks it."""

    label: str
    type: str
    module: nn.Module | None
    params: int
    macs: int
    flops: int
    seconds: float
    children: tuple["Figures", ...]

    def levels(self) -> Iterator[list["Figures"]]:
        level = [self]
        while level:
            yield level
            level = [child for parent in level for child in parent.children]


def check_ignored(name: str, ignored: Iterable[object] | None) -> Ignored:
    if ignored is None:
        return ()
    if isinstance(ignored, str) or not isinstance(ignored, Iterable):
        raise TypeError(f"{name} must be a list, such as [nn.Dropout], not {ignored!r}")
    checked: tuple[Any, ...] = tuple(ignored)
    for each in checked:
        if not issubclass(each if isinstance(each, type) else type(each), nn.Module):
            raise TypeError(f"{name} must hold module classes or modules, not {each!r}")
    return checked


def figures_of(
    profile: Profile, model: nn.Module, ignored: Ignored = (), *, all_work: bool = False
) -> Figures:
    """Returns the model's figures. `all_work` adds the work outside its calls, as in `generate`."""
    modules = {
        profile[name].name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name in profile and profile[name].type == type(module).__name__
    }

    def convert(node: Node, own: Cost, label: str, left_out: bool) -> Figures:
        module = modules.get(node.name)
        left_out = left_out or any(each is module or each is type(module) for each in ignored)
        children = tuple(
            convert(child, child.own.forward, child.name.removeprefix(f"{node.name}."), left_out)
            for child in node.children
        )
        own = Cost() if left_out else own
        macs = sum((child.macs for child in children), own.macs or 0)
        flops = sum((child.flops for child in children), own.flops or 0)
        seconds = sum((child.seconds for child in children), getattr(own, clock) or 0.0)
        return Figures(label, node.type, module, node.params or 0, macs, flops, seconds, children)

    root = profile[""]
    own = root.own.forward
    # A model has no calls if it ran as `model.forward(x)`, or its call began before the profile.
    if all_work or not root.calls:
        own += profile.total.own.forward
    if all_work:
        own = sum((each.forward for each in profile.total.children if each is not root), own)
    clock = clock_of(root.forward + own)  # all modules use one clock, so shares add up
    return convert(root, own, "", False)
