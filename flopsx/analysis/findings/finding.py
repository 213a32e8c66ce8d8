"""The record of a finding."""

from typing import NamedTuple

from flopsx.result.op import Shapes


class Finding(NamedTuple):
    """A problem that a profile shows, and what to do about it. docs/analysis.md lists the kinds.

    `share` is the part of the wall time at stake, or of the MACs if nothing was timed, or of the
    peak for a finding about memory.

    The fields after `text` locate the problem. In `module`, a * stands for the numbers of blocks
    that are taken together. If the cost is spread over modules, `module` is the one with most of
    it, and `type` is their class if they share one. `phase` is set if only one phase is concerned.
    """

    kind: str
    share: float
    text: str
    module: str | None = None
    op: str | None = None
    shapes: Shapes | None = None
    type: str | None = None
    region: str | None = None
    phase: str | None = None
