"""Recognizes a mixture of experts by the attribute names that model libraries share."""

from collections.abc import Iterable
from fractions import Fraction

from torch import nn

from flopsx.capture.modules.contents import children_of

_CHOSEN = ("top_k", "topk", "num_experts_per_tok", "experts_per_token", "moe_top_k", "k")
_AVAILABLE = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")


def active_share(block: nn.Module) -> Fraction | None:
    """Return the share of `block.experts` that one token is routed to, if the block says."""
    experts = children_of(block)["experts"]
    holders = [block, *(children_of(block).get(name) for name in ("gate", "router")), experts]
    holders += [getattr(holder, "config", None) for holder in holders]
    chosen = _first_count(holders, _CHOSEN)
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        available: int | None = len(experts)
    else:
        available = _first_count(holders, _AVAILABLE)
    return Fraction(chosen, available) if chosen and available and chosen <= available else None


def _first_count(holders: Iterable[object], names: tuple[str, ...]) -> int | None:
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if type(value) is int), None)
