"""The result of profiling, as plain data. `flopsx.Profile` adds what can be done with it."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from operator import attrgetter
from typing import Any

from flopsx.result.caveat import Caveat
from flopsx.result.cost import PHASES, Cost
from flopsx.result.environment import BACKLOG, Call, Environment, Trace
from flopsx.result.hardware import Hardware
from flopsx.result.node import SIZES, Node
from flopsx.result.op import Op, UncountedOp
from flopsx.result.parts.hang import Hang, RankState
from flopsx.result.parts.lines import Line, OpLine
from flopsx.result.parts.memory import Memory
from flopsx.result.parts.plan import Plan
from flopsx.result.parts.timeline import Timeline
from flopsx.result.parts.unused import UnusedParameter
from flopsx.result.ranks import Collective, Job, Lifetime, Rank
from flopsx.result.steps import Generation, RunTimes, SlowStep, StepTimes, WarmUp
from flopsx.result.tables import combine_rows

# What wrappers add to the names in named_modules(). A profile leaves them out.
_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_ROW_FIELDS = ("name", "type", "calls", *SIZES, "local_params")


@dataclass(frozen=True, repr=False)
class ProfileData:
    """Totals over the observed steps.

    `total` holds all that ran: its children are the models, and its own cost is the work outside
    them. `regions` cut across that tree, so their costs are not added to it. `caveats` say what
    could not be measured. `step_times`, `slowest_steps` and `run` cover unobserved steps too.
    docs/api.md describes every field.
    """

    total: Node
    regions: tuple[Node, ...]
    ops: tuple[Op, ...]
    unused_parameters: tuple[UnusedParameter, ...]
    steps: int
    wall_seconds: float | None
    dropped_timings: int
    environment: Environment = Environment()  # noqa: RUF009 (it is frozen)
    overhead_seconds: float | None = None
    collectives: tuple[Collective, ...] = ()
    rank: Rank | None = None
    job: Job | None = None
    caveats: tuple[Caveat, ...] = ()
    memory: Memory | None = None
    step_times: StepTimes | None = None
    slowest_steps: tuple[SlowStep, ...] = ()
    samples: int | None = None
    tokens: int | None = None
    padding: float | None = None
    run: RunTimes | None = None
    generation: Generation | None = None
    hardware: Hardware | None = None
    plan: Plan | None = None
    call: Call | None = None
    timelines: tuple[Timeline, ...] = ()
    garbage_seconds: float | None = None
    recompile_seconds: float = 0.0
    warm_up: WarmUp | None = None
    lifetime: Lifetime | None = None
    trace: Trace | None = None
    hang: Hang | None = None
    state: RankState | None = None
    lines: tuple[Line, ...] | None = None
    op_lines: tuple[OpLine, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """The sentences of the `caveats`."""
        return tuple(each.text for each in self.caveats)

    @property
    def transfers(self) -> tuple[Collective, ...]:
        """The collectives whose kernels were recorded."""
        return tuple(row for row in self.collectives if row.busy_seconds is not None)

    @cached_property
    def modules(self) -> tuple[Node, ...]:
        """Every module's node, in the order of `named_modules()`."""
        return tuple(self.total.descendants())

    @cached_property
    def uncounted(self) -> tuple[UncountedOp, ...]:
        """The ops that ran without a formula, slowest first."""
        ops = (op for op in self.ops if op.accuracy == "uncounted" and op.family != BACKLOG)
        rows = map(UncountedOp._make, map(attrgetter(*UncountedOp._fields), ops))
        totals = combine_rows(UncountedOp, rows)
        return tuple(sorted(totals, key=lambda op: -(op.seconds or 0)))

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in (*self.regions, *self.modules)}

    def _find(self, name: str) -> Node | None:
        if name in self._by_name:
            return self._by_name[name]
        parts = [part for part in name.split(".") if part not in _WRAPPER_NAMES]
        unwrapped = self._by_name.get(".".join(parts))
        if unwrapped is None and parts[:1] == ["module"]:
            return self._by_name.get(".".join(parts[1:]))
        return unwrapped

    def __getitem__(self, name: str) -> Node:
        """The module that `named_modules()` calls `name`, or else the region of that name."""
        if not isinstance(name, str):
            raise TypeError(f"a profile is indexed by module name, not by {type(name).__name__}")
        if node := self._find(name):
            return node
        near = [known for known in self._by_name if known.endswith(f".{name}")][:3]
        near = near or difflib.get_close_matches(name, self._by_name, n=3, cutoff=0.5)
        hint = (
            f"Did you mean {' or '.join(map(repr, near))}?"
            if near
            else f"Its names begin with {list(self._by_name)[:5]}."
        )
        raise KeyError(f"this profile has no module or region named {name!r}. {hint}")

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def rows(self) -> list[dict[str, Any]]:
        """A flat record for each module, with columns such as `forward_macs`."""
        return [
            {name: getattr(node, name) for name in _ROW_FIELDS}
            | {
                f"{phase}_{each.name}": getattr(getattr(node, phase), each.name)
                for phase in PHASES
                for each in fields(Cost)
            }
            | (asdict(node.memory) if node.memory else {})
            for node in self.modules
        ]


def rank_count(profile: ProfileData) -> int:
    """Returns the number of ranks whose figures the profile sums."""
    return len(profile.job.ranks) if profile.job else 1


def steps_of_all_ranks(profile: ProfileData) -> int:
    """Returns what a total must be divided by to give one step of one rank."""
    return max(1, profile.steps) * rank_count(profile)
