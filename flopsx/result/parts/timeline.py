"""What ran when, in the last steps and in the slowest. Times are whole nanoseconds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.result.caveat import Kind

# A saved profile with this many slices takes about 100 MB.
MOST_SLICES = 4_000_000

LEFT_OUT_RANKS = Kind(
    "timeline ranks",
    "The timeline leaves out {count:,} of the ranks, from rank {subject} on, to stay within "
    f"{MOST_SLICES:,} slices. The files of those ranks have their timelines.",
)


class Label(NamedTuple):
    """What a slice shows. `kind` is "region", "phase", "module", "op", "collective" or "kernel".

    `detail` is a module's class, an op's shapes, or the size of a collective's group.
    """

    kind: str
    name: str
    module: str | None = None
    phase: str | None = None
    detail: str | None = None


class KeptStep(NamedTuple):
    """A step that the timeline covers. `number` is the step's index, from 0."""

    number: int
    start: int
    duration: int
    is_slowest: bool = False


@dataclass(frozen=True, slots=True)
class Track:
    """The slices of a "thread" or a "stream", as columns. Slices nest, and parents come first."""

    kind: str
    name: str
    labels: tuple[int, ...] = field(repr=False)
    starts: tuple[int, ...] = field(repr=False)
    durations: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Timeline:
    """The timeline of one process. Times count from `origin`, which is in seconds since 1970."""

    rank: int | None
    origin: float
    steps: tuple[KeptStep, ...]
    labels: tuple[Label, ...] = field(repr=False)
    tracks: tuple[Track, ...]

    def __post_init__(self) -> None:
        for track in self.tracks:
            if not len(track.labels) == len(track.starts) == len(track.durations):
                raise ValueError(f"the timeline is damaged: the columns of {track.name!r} differ")
            if max(track.labels, default=-1) >= len(self.labels):
                raise ValueError(f"the timeline is damaged: {track.name!r} has an unknown label")

    @property
    def slices(self) -> int:
        return sum(len(track.labels) for track in self.tracks)
