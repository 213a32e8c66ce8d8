"""Puts a profile together from all that a session has gathered."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from flopsx.capture.assemble import environment
from flopsx.capture.assemble.caveats import caveats_of
from flopsx.capture.assemble.hidden_work import hidden_work
from flopsx.capture.assemble.memory import MemoryByBranch
from flopsx.capture.assemble.nodes import region_nodes, total_node
from flopsx.capture.assemble.places import locate
from flopsx.capture.assemble.rows import Rows
from flopsx.capture.assemble.steps import timed_figures
from flopsx.capture.memory.allocations import MemoryReading
from flopsx.capture.modules.gradients import Gradients
from flopsx.capture.modules.sites import Sites
from flopsx.capture.modules.tree import Tree
from flopsx.capture.steps.clock import StepClock
from flopsx.capture.windows.snapshots import Span
from flopsx.facade import Profile
from flopsx.result.caveat import Caveat
from flopsx.result.ranks import Rank

if TYPE_CHECKING:
    from flopsx.capture._native import Recording


def assemble(
    span: Span,
    recording: "Recording",
    sites: Sites,
    tree: Tree,
    clock: StepClock,
    gradients: Gradients,
    *,
    counted: bool,
    rank: Rank | None,
    caveats: Iterable[Caveat],
    followed: MemoryReading | None,
) -> Profile:
    totals = span.totals()
    scopes, columns = span.columns()
    places = locate(scopes, sites, tree)
    every_row = Rows.of_snapshot(columns, places, counted)
    rows = every_row.outside([each for each in sites.regions.values() if not each.counts])
    ops = rows.ops()
    setting = environment.describe(ops, (site.module() for site in sites.modules.values()))
    held = MemoryByBranch(followed, places, tree, setting.device_type) if followed else None
    total = total_node(rows, tree, list(map(held.of_branch, tree.branches)) if held else ())
    found = (
        *caveats_of(recording, sites, tree, clock, rows.timed),
        *hidden_work(rows, sites, tree),
        *(held.caveats() if held else ()),
        *caveats,
    )
    return Profile(
        total=total,
        regions=region_nodes(every_row, sites),
        ops=ops,
        unused_parameters=gradients.unused(tree),
        steps=totals.steps,
        wall_seconds=totals.wall_seconds if rows.timed else None,
        dropped_timings=totals.dropped_timings,
        overhead_seconds=totals.overhead_seconds,
        caveats=found,
        collectives=rows.collectives(),
        rank=rank,
        environment=setting,
        memory=held.memory if held else None,
        samples=totals.samples,
        tokens=totals.tokens,
        padding=totals.padding / totals.positions if totals.positions else None,
        **(timed_figures(span, places, total, setting.device_count) if rows.timed else {}),
    )
