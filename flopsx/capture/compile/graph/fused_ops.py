"""Computes a fused op's cost, and each module's share of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from flopsx.capture.compile.graph.arithmetic import Term, Work, is_product, term_of, work_of
from flopsx.capture.compile.graph.fusion import Traffic
from flopsx.capture.compile.graph.listing import Node
from flopsx.capture.compile.graph.owners import Owner
from flopsx.capture.compile.graph.shapes import Shape, Sizes

if TYPE_CHECKING:
    from flopsx.capture._native import Counts


class Share(NamedTuple):
    """A module's part of a fused op. `crossing` is what it would read and write if not fused."""

    terms: tuple[tuple[Term, int], ...]
    crossing: tuple[Shape, ...]
    dtype: str | None
    is_recomputed: bool = False  # counts only the forward work that attention's backward repeats


class FusedOp(NamedTuple):
    """A fused op without node names, so that the costs of equal layers are computed once."""

    shares: tuple[Share, ...]
    traffic: tuple[Traffic, ...]


def shares_of(
    nodes: Sequence[Node],
    copies: Sequence[tuple[Node, Shape]],
    owners: Mapping[Node, Owner],
    spelled_out: set[Node],
    outputs: set[Node],
) -> Iterator[tuple[Owner, Share]]:
    groups: dict[Owner, list[Node]] = defaultdict(list)
    copied: dict[Owner, list[Shape]] = defaultdict(list)
    for node in nodes:
        groups[owners[node]].append(node)
    for cursor, shape in copies:
        copied[owners[cursor]] += [shape, shape]
    for owner in {**groups, **copied}:
        own = groups[owner]
        terms = Counter(filter(None, (term_of(node, node in spelled_out) for node in own)))
        crossing = (*_crossing(own, outputs), *copied[owner])
        products = [node.inputs[0] for node in own if is_product(node.space, node.op)]
        dtypes = [each.dtype for each in (*filter(None, (x.shape for x in products)), *crossing)]
        floating = (each for each in dtypes if getattr(torch, each).is_floating_point)
        share = Share(tuple(terms.items()), crossing, next(floating, next(iter(dtypes), None)))
        yield owner, share
        if any("attention" in node.op and node.op.endswith("_backward") for node in own):
            yield owner._replace(phase="recompute"), share._replace(crossing=(), is_recomputed=True)


def _crossing(nodes: list[Node], outputs: set[Node]) -> list[Shape]:
    inside = set(nodes)

    def is_needed_outside(node: Node) -> bool:
        return node in outputs or any(
            is_needed_outside(user) if user.viewed else user not in inside for user in node.users
        )

    written = [node for node in nodes if is_needed_outside(node) or not node.users]
    read = {
        # An embedding reads as much as it returns, and an expanded view no more than its base.
        # MKL's linear takes its weight twice, packed and unpacked.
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
        self._work: dict[Term, Work | None] = {}

    def is_counted(self, share: Share) -> bool:
        return all(self._work_of(term) is not None for term, _ in share.terms)

    def of(self, kernel: FusedOp) -> Iterator["Counts"]:
        """Yield each share's cost. The op's bytes are split in proportion to `Share.crossing`."""
        size = self._sizes.bytes
        moved = sum(
            min(size(whole), sum(map(size, parts))) if parts else size(whole)
            for whole, parts in kernel.traffic
        )
        weights = [sum(map(size, share.crossing)) for share in kernel.shares]
        split = [moved * weight // (sum(weights) or 1) for weight in weights]
        split[weights.index(max(weights))] += moved - sum(split)
        for share, amount in zip(kernel.shares, split, strict=True):
            macs = flops = 0
            for term, count in share.terms:
                work = self._work_of(term) or Work()
                macs += count * (work.recomputed_macs if share.is_recomputed else work.macs)
                flops += count * (work.recomputed_flops if share.is_recomputed else work.flops)
            yield macs, flops, amount

    def _work_of(self, term: Term) -> Work | None:
        if term not in self._work:
            self._work[term] = work_of(term, self._sizes)
        return self._work[term]
