"""Finds the experts of a mixture, and the share of them that one token is routed to.

Experts are a list of modules, or weights that are stacked along their first dimension. Their number
and the number that a token uses are read from the attributes that model libraries share.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from torch import nn

from flopsx.capture.modules.parameters import Weight

_CHOSEN = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "num_selected_experts"),
    *("n_activated_experts", "num_active_experts", "moe_top_k", "moe_topk", "top_k_experts"),
    *("top_k", "topk", "k"),
)
_AVAILABLE = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_routed_experts", "n_experts"),
    *("moe_num_experts", "num_moe_experts", "num_expert", "n_expert"),
)
_COUNTS = frozenset((*_CHOSEN, *_AVAILABLE))
_USUAL_CHILDREN = frozenset(("experts", "router", "gate"))
_EXPERTS = re.compile(r"(?!.*shared)(.*_)?experts")
_ROUTER = re.compile(r"(.*_)?(rout(er|ing)(_.*)?|gat(e|ing)(_(net.*|layer|linear|weight))?|switch)")
_MIXTURE_TYPE = re.compile(r"Mo[Ee]|MOE|Mixture")
_CHOSEN_IN_TYPE = re.compile(r"Top(\d+)")  # as in SwitchTransformersTop1Router
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_DEEPEST = 3  # how far below a mixture its router's weight or a stacked weight may lie


class _Site(Protocol):
    type: str
    is_unrouted: bool

    @property
    def module(self) -> Callable[[], nn.Module | None]: ...
    @property
    def children(self) -> Mapping[str, "_Site"]: ...
    @property
    def weights(self) -> Mapping[str, Weight]: ...
    def unwrapped(self) -> "_Site": ...


def states_counts(module: nn.Module) -> bool:
    """A quick test for a mixture or its router."""
    return not _COUNTS.isdisjoint(vars(module))


def has_usual_children(names: Iterable[str]) -> bool:
    """A quick test for a mixture."""
    return not _USUAL_CHILDREN.isdisjoint(names)


def mark_inactive(candidates: Iterable[_Site]) -> None:
    """Set the inactive part of the experts' weights, or `is_unrouted` where that is not known."""
    mixtures: set[_Site] = set()
    shares: dict[Weight, float] = {}
    # The innermost mixtures come first, since the modules around them often repeat their counts.
    for block in sorted(set(candidates), key=lambda each: len(_below(each))):
        experts, share = _experts_of(block, mixtures)
        routers = (child for name, child in block.children.items() if _ROUTER.fullmatch(name))
        for part in _below(block) if experts else routers:
            part.is_unrouted = False  # it repeats the counts of its mixture, but is none itself
        block.is_unrouted = experts is not None and not (experts and share)
        if experts and share:
            mixtures.add(block)
            shares |= dict.fromkeys(experts, share)
    for weight, share in shares.items():
        weight.size = weight.size._replace(inactive=weight.size.params * (1 - share))


def _experts_of(block: _Site, mixtures: set[_Site]) -> tuple[list[Weight] | None, float | None]:
    """Return the routed weights, which are None if the block is no mixture, and their share."""
    children = {n: c.unwrapped() for n, c in block.children.items() if "shared" not in n}
    named = [child for name, child in children.items() if _EXPERTS.fullmatch(name)]
    lists = [child for child in children.values() if _length(child) > 1 and child not in named]
    routers = [c for n, c in children.items() if _ROUTER.fullmatch(n) and c not in lists]
    near = list(_near(block, mixtures, _DEEPEST))
    stacks = {each.shape[0] for site in near for each in _stacked(site)}
    holders = [block, *(site for each in (*routers, *named) for site in _with_bases(each))]
    stated = {count for count in _counts(holders, _AVAILABLE) if count > 1}
    if not (named or lists or stacks or (routers and stated)):
        return None, None

    if named:
        found = stacks | {_length(site) for each in named for site in _near(each, mixtures, 1)}
        found |= {_length(child) for each in named for child in each.children.values()}
        sizes = {max(_length(each) for each in named) or max(found, default=0)}
        parts = named
    else:
        # The router has an output for each expert, which tells a list of experts from other lists.
        judges = near if _MIXTURE_TYPE.search(block.type) else routers
        sizes = stated or _widths(block, judges) & (stacks | set(map(_length, lists)))
        parts = [each for each in lists if _length(each) in sizes]
        parts = [e for e in parts if not any(s in mixtures or s.is_unrouted for s in _below(e))]
    experts = [
        w for each in parts for site in _below(each, mixtures) for w in site.weights.values()
    ]
    if not named:
        experts += (weight for site in near for weight in _stacked_with_biases(site, sizes))
    if not experts:
        is_mixture = bool(named or (routers and stated)) and mixtures.isdisjoint(_below(block))
        return [] if is_mixture else None, None

    if not stated and named:
        stated = set(_configured(holders, _AVAILABLE)) if not any(sizes) else set()
        # A rank may hold only some of the experts that its router chooses from.
        widths = _widths(block, routers)
        if any(sizes) and len(widths) == 1 and max(widths) % max(sizes) == 0:
            stated = widths
    available = max(stated or sizes)
    holders += (child for child in children.values() if child not in holders)
    chosen = next(_chosen(holders), 0)
    return experts, chosen / available if 0 < chosen <= available else None


def _chosen(holders: list[_Site]) -> Iterator[int]:
    yield from _counts(holders, _CHOSEN)
    yield from (int(match[1]) for each in holders if (match := _CHOSEN_IN_TYPE.search(each.type)))
    yield from _configured(holders, _CHOSEN)


def _counts(holders: Iterable[_Site], names: tuple[str, ...]) -> Iterator[int]:
    for module in (each.module() for each in holders):
        for name in names if module is not None else ():
            # Asking a module for an attribute that it lacks is slow.
            is_there = name in vars(module) or hasattr(type(module), name)
            if is_there and type(value := getattr(module, name, None)) is int:
                yield value


def _configured(holders: Iterable[_Site], names: tuple[str, ...]) -> Iterator[int]:
    for module in (each.module() for each in holders):
        for config in (getattr(module, name, None) for name in ("config", "cfg", "args")):
            for name in names if config is not None else ():
                value = None
                with contextlib.suppress(Exception):  # a value that varies by layer may be refused
                    value = config.get(name) if type(config) is dict else getattr(config, name)
                if type(value) is int:
                    yield value


def _with_bases(site: _Site | None) -> Iterator[_Site]:
    """PEFT keeps the module that an adapter wraps as `base_layer`."""
    while site:
        yield site
        site = site.children.get("base_layer")


def _length(site: _Site) -> int:
    return len(site.children) or len(site.weights) if isinstance(site.module(), _LISTS) else 0


def _widths(block: _Site, routers: Iterable[_Site]) -> set[int]:
    """Return the possible numbers of the routers' outputs."""
    own = (weight for name, weight in block.weights.items() if _ROUTER.fullmatch(name))
    sites = (site for each in routers if each is not block for site in _near(each, set(), _DEEPEST))
    inner = (weight for site in sites for weight in site.weights.values())
    return {
        *(min(weight.shape) for weight in own if len(weight.shape) == 2),
        *(weight.shape[0] for weight in inner if len(weight.shape) == 2),
    }


def _stacked(site: _Site) -> list[Weight]:
    found = [weight for weight in site.weights.values() if len(weight.shape) == 3]
    return [] if found and "Conv" in site.type else found


def _stacked_with_biases(site: _Site, sizes: set[int]) -> Iterator[Weight]:
    stacked = _stacked(site)
    if site.type == "Embedding" or any(each.shape[0] in sizes for each in stacked):
        for name, weight in site.weights.items():
            is_router = weight not in stacked and _ROUTER.fullmatch(name)
            if len(weight.shape) > 1 and weight.shape[0] in sizes and not is_router:
                yield weight


def _near(site: _Site, mixtures: set[_Site], depth: int) -> Iterator[_Site]:
    """Yield the site and those just below it, but not lists, shared experts or other mixtures."""
    yield site
    for name, child in site.children.items() if depth and not _length(site) else ():
        if child not in mixtures and "shared" not in name and not _length(child):
            yield from _near(child, mixtures, depth - 1)


def _below(root: _Site, without: Iterable[_Site] = ()) -> set[_Site]:
    found, pending = set(), [root]
    while pending:
        if (site := pending.pop()) not in found and site not in without:
            found.add(site)
            pending += site.children.values()
    return found
