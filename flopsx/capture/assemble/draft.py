"""A profile under construction."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from flopsx.capture.assemble import environment
from flopsx.capture.assemble.meta_work import is_plan
from flopsx.capture.assemble.nodes import region_nodes, total_node
from flopsx.capture.assemble.places import locate
from flopsx.capture.assemble.rows import Rows
from flopsx.capture.probe.context import Context
from flopsx.capture.windows.snapshots import TotalsSnapshot, rows_until
from flopsx.result.caveat import Caveat, Kind
from flopsx.result.node import Node
from flopsx.result.profile import ProfileData
from flopsx.result.tables import Columns


class Draft:
    """The rows and the module tree of a profile, to which each probe adds its part.

    A probe sets `fields` of the profile, adds `caveats`, or sets `node_columns`: a field of `Node`
    with one value for each of `tree.branches`.
    """

    def __init__(self, context: Context, totals: TotalsSnapshot, is_window: bool) -> None:
        self.is_window, self.is_from_start = is_window, totals.since is None
        self.totals = totals.values()
        self.tree = context.tree()
        self._sites = sites = context.sites
        scopes, columns = totals.columns()
        self.places = locate(scopes, sites, self.tree)
        self._excluded = [region for region in sites.regions.values() if not region.is_in_steps]
        rows = self._all_rows = Rows.of_snapshot(columns, self.places, context.options.counts_ops)
        self.dry_run: Rows | None = None  # a real job's ops on the meta device, in no other rows
        if "meta" in rows.columns["device"] and is_plan(rows, context.model):
            self._all_rows = replace(rows, timed=False)
        elif "meta" in rows.columns["device"]:
            self.dry_run = rows.where([each == "meta" for each in rows.columns["device"]])
            self._all_rows = self._without_dry_run(rows)
        if context.last_step_end is None:
            self.rows = self._all_rows.outside(self._excluded)
        else:
            self.rows = self.rows_of(rows_until(context.last_step_end.columns()[1], columns))
        self._ops = self.rows.ops()
        modules = (site.module() for site in sites.modules.values())
        # A plan's device is the meta device, whatever it has run on the host.
        ops = self._ops if self.rows.timed else [op for op in self._ops if op.device == "meta"]
        self.environment = environment.describe(ops, modules, self.totals["tf32"])
        self.fields: dict[str, Any] = {"unused_parameters": ()}
        self.node_columns: dict[str, list[Any]] = {}
        self.caveats: list[Caveat] = []

    def rows_of(self, columns: Columns) -> Rows:
        """Return the rows of an earlier snapshot that belong to steps."""
        rows = Rows.of_snapshot(columns, self.places, self._all_rows.counted)
        rows = replace(self._without_dry_run(rows), timed=self._all_rows.timed)
        return rows.outside(self._excluded)

    def _without_dry_run(self, rows: Rows) -> Rows:
        if self.dry_run is None:
            return rows
        return rows.where([each != "meta" for each in rows.columns["device"]])

    def add_counted(self, *counts: tuple[Kind, int]) -> None:
        """Add a caveat of each kind whose count is not zero."""
        self.caveats += (kind(count=count) for kind, count in counts if count)

    @cached_property
    def total(self) -> Node:
        """The root of the module tree. `node_columns` that are set after this is read are lost."""
        return total_node(self.rows, self.tree, self.node_columns)

    def finish(self) -> ProfileData:
        return ProfileData(
            total=self.total,
            regions=region_nodes(self._all_rows, self._sites),
            ops=self._ops,
            collectives=self.rows.collectives(),
            environment=self.environment,
            caveats=tuple(self.caveats),
            dropped_timings=self.totals["dropped_timings"],
            **self.fields,
        )
