"""The options that choose what a report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from flopsx.reports.table.basis import BASES
from flopsx.reports.table.columns import SORT_KEYS, keys_of
from flopsx.result.cost import PHASES

GROUPINGS = ("tree", "module", "class", "op", "shape", "line")


@dataclass(frozen=True)
class View:
    """The validated options of `Profile.report()`, which describes the fields."""

    by: str = "tree"
    depth: int | None = None
    sort: str | None = None
    name: str | None = None
    min_share: float | None = None
    fold: bool = True
    phases: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    per: str | None = None  # by default one step, but the totals in CSV

    def __post_init__(self) -> None:
        if self.phases is not None:
            phases = [self.phases] if isinstance(self.phases, str) else self.phases
            object.__setattr__(self, "phases", tuple(dict.fromkeys(phases)))
        if self.by not in GROUPINGS:
            raise ValueError(f"by must be one of {GROUPINGS}, not {self.by!r}")
        if self.per not in (None, *BASES):
            raise ValueError(f"per must be one of {BASES}, not {self.per!r}")
        if self.sort not in (None, *SORT_KEYS):
            raise ValueError(f"sort must be one of {SORT_KEYS}, not {self.sort!r}")
        if self.depth is not None and self.depth < 0:
            raise ValueError(f"depth must be at least 0, not {self.depth}")
        if self.phases is not None and not (self.phases and set(self.phases) <= set(PHASES)):
            raise ValueError(f"phases must be among {PHASES}, not {self.phases!r}")
        if self.columns is not None:
            object.__setattr__(self, "columns", keys_of(self.columns))

    @property
    def folds(self) -> bool:
        return self.fold and self.name is None

    @property
    def title(self) -> str:
        """The heading of the column of names."""
        return "module" if self.by == "tree" else self.by

    @property
    def least_share(self) -> float:
        if self.min_share is None:
            return 0.01 if self.name is None else 0
        return self.min_share

    @property
    def summed_phases(self) -> tuple[str, ...]:
        return tuple(phase for phase in PHASES if phase in (self.phases or PHASES))

    def matches(self, *names: str | None) -> bool:
        wanted = (self.name or "").strip().lower()
        known = [name.lower() for name in names if name is not None]
        globs = (wanted, f"*.{wanted}")  # a glob may begin at any dot of a name
        return not wanted or any(
            wanted in name or any(fnmatchcase(name, glob) for glob in globs) for name in known
        )
