"""The record of a finding."""

from typing import NamedTuple

from flopsx.result.op import Shapes
from flopsx.result.parts.lines import Located


class Finding(NamedTuple):
    """A problem that a profile shows, and what to do about it. docs/analysis.md lists the kinds.

    `share` is the part of the wall time at stake, or of the MACs if nothing was timed, or of the
    peak for a finding about memory.

    The fields after `text` locate the problem. In `module`, a * stands for the numbers of blocks
    that are taken together. If the cost is spread over modules, `module` is the one with most of
    it, and `type` is their class if they share one. `phase` is set if only one phase is concerned.
    `file` and `line` are set if the profile has source lines.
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
    file: str | None = None
    line: int | None = None

    def at(self, place: Located | None) -> "Finding":
        return self._replace(file=place.file, line=place.line) if place else self
