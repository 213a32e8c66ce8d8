"""Computes a fused op's cost, and each module's share of it."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from flopsx.capture.compile.graph.arithmetic import Term, Work, family_of, term_of, work_of
from flopsx.capture.compile.graph.fusion import Traffic
from flopsx.capture.compile.graph.listing import Node, Owner
from flopsx.capture.compile.graph.shapes import Shape, Sizes
from flopsx.capture.formulas import Counts


class Share(NamedTuple):
    """A module's part of a fused op. `crossing` is what the part would read and write alone."""

    terms: tuple[tuple[Term, int], ...] = ()
    crossing: tuple[Shape, ...] = ()
    dtype: str | None = None
    has_product: bool = False  # one that the fused op is built around, and not a spelled-out one
    is_recomputed: bool = False  # counts only the forward work that attention's backward repeats


class FusedOp(NamedTuple):
    """A fused op without node names, so that the costs of equal layers are computed once."""

    shares: tuple[Share, ...]
    traffic: tuple[Traffic, ...]


def shares_of(nodes: list[Node], copies: list[tuple[Node, Shape]]) -> Iterator[tuple[Owner, Share]]:
    groups: dict[Owner, list[Node]] = defaultdict(list)
    copied: dict[Owner, list[Shape]] = defaultdict(list)
    for node in nodes:
        groups[node.owner].append(node)
    for consumer, shape in copies:
        copied[consumer.owner] += [shape, shape]
    for owner in {**groups, **copied}:
        own = groups[owner]
        terms = Counter(filter(None, map(term_of, own)))
        crossing = (*_crossing(own), *copied[owner])
        operands = (node.inputs[0].shape for node in own if node.is_product)
        dtypes = [each.dtype for each in (*operands, *crossing) if each]
        floating = (each for each in dtypes if getattr(torch, each).is_floating_point)
        dtype = next(floating, next(iter(dtypes), None))
        share = Share(tuple(terms.items()), crossing, dtype, any(each.is_product for each in own))
        yield owner, share
        if any(family_of(node) == "attention" and node.op.endswith("_backward") for node in own):
            yield owner._replace(phase="recompute"), share._replace(crossing=(), is_recomputed=True)


def main_family(nodes: list[Node]) -> str:
    """Return the family of a fused op's attention, convolution or product, or else "fused"."""
    found = set(map(family_of, nodes))
    return next((x for x in ("attention", "convolution", "product") if x in found), "fused")


def _crossing(nodes: list[Node]) -> list[Shape]:
    inside = set(nodes)

    def is_needed_outside(node: Node) -> bool:
        return node.is_output or any(
            is_needed_outside(user) if user.viewed else user not in inside for user in node.users
        )

    written = [node for node in nodes if is_needed_outside(node) or not node.users]
    read = {
        # An embedding reads as much as it returns, and an expanded view no more than its base.
        # MKL's linear is given its weight twice, packed and unpacked.
        node if node.op == "embedding" else each.base
        for node in nodes
        for each in (node.inputs[::2] if node.op == "_mkl_linear" else node.inputs)
        if each.base not in inside
    }
    ordered = [*written, *sorted(read, key=lambda node: node.index)]
    return list(filter(None, (node.shape for node in ordered)))


class Costs:
    """The costs of fused ops at one set of input sizes."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._work_of = functools.cache(functools.partial(work_of, sizes=sizes))

    def is_counted(self, share: Share) -> bool:
        return all(self._work_of(term) is not None for term, _ in share.terms)

    def of(self, op: FusedOp) -> Iterator[Counts]:
        """Yield each share's cost. The op's bytes are split in proportion to `Share.crossing`.

        A product gets all of its own bytes first, since what is fused into it works on registers.
        """
        size = self._sizes.bytes
        moved = sum(
            min(size(whole), sum(map(size, parts))) if parts else size(whole)
            for whole, parts in op.traffic
        )
        weights = [sum(map(size, share.crossing)) for share in op.shares]
        first = [each * share.has_product for each, share in zip(weights, op.shares, strict=True)]
        later = list(map(operator.sub, weights, first))
        taken = min(moved, sum(first)) if any(later) else moved * any(first)
        split = map(operator.add, _split(taken, first), _split(moved - taken, later))
        for share, amount in zip(op.shares, split, strict=True):
            macs = flops = 0
            for term, count in share.terms:
                work = self._work_of(term) or Work()
                macs += count * (work.recomputed_macs if share.is_recomputed else work.macs)
                flops += count * (work.recomputed_flops if share.is_recomputed else work.flops)
            yield macs, flops, amount


def _split(amount: int, weights: list[int]) -> list[int]:
    parts = [amount * weight // (sum(weights) or 1) for weight in weights]
    parts[weights.index(max(weights))] += amount - sum(parts)
    return parts
