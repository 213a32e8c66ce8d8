"""A node of the module tree."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from flopsx.result.cost import PhaseCosts
from flopsx.result.op import Shapes
from flopsx.result.parts.memory import NodeMemory

SIZES = ("params", "trainable_params", "active_params", "param_bytes")
# Tells a weight's shards from its replicas on other ranks. It has the weight's number in its
# profile, a hash of some of its values or 0 if those say nothing, and then its SIZES.
Fingerprint = tuple[int, int, int, int, int, int]


@dataclass(frozen=True, slots=True)
class Node(PhaseCosts):
    """A module, a region or the total. Its costs include its children's, except in `own`.

    `calls` counts forward calls. `active_params` is how many parameters one token uses, which is
    fewer than `params` in a mixture of experts. `params` is the logical count, however they are
    sharded, and `local_params` how many this rank stores: in a merged profile, the most on a rank.
    `memory` is None for a region, and unless memory was followed. `output_shapes` are those of the
    first eight tensors that its first observed call returned, and None if no call was seen.
    A trace has no parameters, so all their counts are None.
    `fingerprints` are for `merge()`: those of the module's own plain weights, on a rank of a job.
    """

    name: str
    type: str
    calls: int
    params: int | None
    trainable_params: int | None
    active_params: int | None
    param_bytes: int | None
    own: PhaseCosts = field(repr=False)
    children: tuple["Node", ...] = field(repr=False)
    local_params: int | None = 0
    memory: NodeMemory | None = None
    output_shapes: Shapes | None = None
    fingerprints: tuple[Fingerprint, ...] = field(default=(), repr=False)

    @property
    def own_params(self) -> int | None:
        """The parameters that no child holds. Children that share parameters make this too low."""
        return self.params and max(
            0, self.params - sum(child.params or 0 for child in self.children)
        )

    def descendants(self) -> Iterator["Node"]:
        """Yields parents before their children, in the order of `named_modules()`."""
        pending = list(reversed(self.children))
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children))


def own_memory(node: Node, figure: str) -> int | None:
    """A field of the node's `memory` without its children's. Tied weights make this too low."""
    if node.memory is None:
        return None
    below = (getattr(child.memory, figure) for child in node.children if child.memory)
    own: int = getattr(node.memory, figure) - sum(below)
    return max(0, own)
