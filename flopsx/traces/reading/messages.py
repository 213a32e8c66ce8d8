"""Gathers a collective's name, size and group from the several events that describe it."""

import math
import re
from typing import NamedTuple

from flopsx.traces.reading.document import Arguments
from flopsx.traces.reading.operands import Operand, Tensor, bytes_per_element

# The names of a live profile, by their spelling without underscores. The first match counts.
_KINDS = {
    kind.replace("_", ""): kind
    for kind in (
        *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"),
        *("gather", "scatter", "send_recv", "send", "recv", "barrier"),
    )
}
_PREFIX = re.compile(r"c10d::(monitored)?|[a-z]+:|[nr]ccl(dev)?kernel")


class CollectiveInfo(NamedTuple):
    """What one event says of a collective. A field that it does not give is None."""

    name: str | None = None
    bytes: int | None = None
    group_size: int | None = None
    group: str | None = None
    sequence: int | None = None

    def joined(self, other: "CollectiveInfo") -> "CollectiveInfo":
        """Takes from `other` the fields that this one lacks, and the larger of two buffers."""
        fields = (
            theirs if mine is None else mine for mine, theirs in zip(self, other, strict=True)
        )
        sizes = [each for each in (self.bytes, other.bytes) if each is not None]
        return CollectiveInfo._make(fields)._replace(bytes=max(sizes, default=None))


def kind_of(name: str) -> str | None:
    """Takes the name of an op, of a back end's range, or of a kernel."""
    stem = name.replace("_", "").lower()
    if prefix := _PREFIX.match(stem):
        stem = stem[prefix.end() :]
    return next((kind for start, kind in _KINDS.items() if stem.startswith(start)), None)


def message_in(arguments: Arguments) -> CollectiveInfo:
    """Reads the arguments that torch gives to NCCL's kernels and to `record_param_comms`."""
    width = bytes_per_element(arguments.dtype)
    counts = [each for each in (arguments.elements_in, arguments.elements_out) if each is not None]
    return CollectiveInfo(
        kind_of(arguments.collective or ""),
        max(0, *counts) * width if counts and width else None,
        max(0, arguments.group_size or 0) or None,
        None if arguments.group is None else str(arguments.group),
        max(0, arguments.group_sequence or 0) or None,
    )


def buffer_of(operands: tuple[Operand, ...]) -> tuple[int | None, int | None]:
    """Returns the elements of the largest buffer, and the size of an element, each if known."""
    buffers = [
        [
            each
            for each in (operand if type(operand) is tuple else [operand])
            if type(each) is Tensor
        ]
        for operand in operands
    ]
    counts = (sum(math.prod(each.sizes) for each in buffer) for buffer in buffers if buffer)
    dtype = next((each.dtype for buffer in buffers for each in buffer if each.dtype), None)
    return max(counts, default=None), bytes_per_element(dtype)
