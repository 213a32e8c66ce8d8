"""One thing to fix."""

from typing import NamedTuple

from flopsx.result.op import Shapes


class Finding(NamedTuple):
    """`share` is the part of the wall time at stake, or of the MACs where nothing was timed.

    For findings about memory it is a part of the peak. docs/analysis.md lists the kinds.

    The other fields say what it is about. In `module`, a * stands for the numbers of blocks that
    are taken together. If the cost is spread over modules, `module` is the one with most of it, and
    `type` their class if they have one in common. `region` is the name of a region, and `phase` is
    set if the finding is about one alone.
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
