"""The rows of the extension's table, as columns by name.

A row is an op's, a collective's, or a scope's *account*, which has its calls and all its host time.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import add
from typing import Any

from flopsx.capture.assemble.fused_layers import divide_fused_layers
from flopsx.capture.assemble.places import Place
from flopsx.capture.assemble.shared_time import share_time
from flopsx.capture.formulas import FAMILIES
from flopsx.capture.libraries.delegating import settle_delegating
from flopsx.capture.modules.sites import Region
from flopsx.result.cost import COST_METRICS, PHASES, Cost
from flopsx.result.metrics import METRICS, Metric
from flopsx.result.op import Op
from flopsx.result.ranks import Collective
from flopsx.result.tables import Columns, add_into, combine_rows, rows_in


@dataclass(frozen=True)
class Rows:
    columns: Mapping[str, Sequence[Any]]
    counted: bool
    timed: bool = True

    @staticmethod
    def of_snapshot(given: Columns, places: Mapping[int, Place], counted: bool) -> "Rows":
        columns: dict[str, Sequence[Any]] = dict(given)
        columns["place"] = list(map(places.__getitem__, given["scope"]))
        products = zip(given["macs"], given["other_flops"], strict=True)
        columns["flops"] = [2 * macs + other for macs, other in products]
        columns["predicted_seconds"] = columns["shared_seconds"] = (None,) * len(given["scope"])
        if any(place.fused_op is not None for place in places.values()):
            columns = share_time(columns)
        columns = settle_delegating(divide_fused_layers(columns))
        columns["is_account"] = [name is None for name in columns["name"]]
        return Rows(columns, counted)

    def where(self, chosen: Sequence[bool]) -> "Rows":
        columns = {name: list(compress(column, chosen)) for name, column in self.columns.items()}
        return replace(self, columns=columns)

    def outside(self, regions: Collection[Region]) -> "Rows":
        if not regions:
            return self
        left_out = frozenset(regions)
        return self.where([left_out.isdisjoint(place.regions) for place in self.columns["place"]])

    def accounts(self) -> Iterable[tuple[Place, str, int]]:
        """Yield the place, phase and calls of each account."""
        rows = zip(*(self.columns[name] for name in ("place", "phase", "calls")), strict=True)
        return compress(rows, self.columns["is_account"])

    def ops(self) -> tuple[Op, ...]:
        rows = zip(self.columns["name"], self.columns["accuracy"], strict=True)
        chosen = [name is not None and kind != "collective" for name, kind in rows]
        families = [name and FAMILIES[name] for name in self.columns["name"]]
        return self._records(Op, chosen, family=families)

    def collectives(self) -> tuple[Collective, ...]:
        if "collective" not in self.columns["accuracy"]:
            return ()
        rows = self.where([each == "collective" for each in self.columns["accuracy"]])
        # The extension keeps a group's size and the bytes of its name as the row's two shapes.
        groups = [shapes or ((0,), ()) for shapes in rows.columns["shapes"]]
        return rows._records(
            Collective,
            None,
            group_size=[size or None for (size,), _ in groups],
            group=[bytes(name).decode(errors="replace") or None for _, name in groups],
        )

    def costs_by(self, owners: Iterable[int], count: int) -> dict[str, list[Any]]:
        """Sum the cost columns of `count` owners, given the index of each row's owner."""
        columns = dict(self.columns)
        # An account has the host time of its ops already.
        timed = zip(columns["name"], columns["host_seconds"], strict=True)
        columns["host_seconds"] = [seconds if name is None else None for name, seconds in timed]
        if "collective" in columns["accuracy"]:
            # A collective's bytes go between ranks, and its kernels have rows of their own.
            for name in ("bytes", "kernel_seconds", "busy_seconds"):
                pairs = zip(columns["accuracy"], columns[name], strict=True)
                columns[name] = [None if kind == "collective" else each for kind, each in pairs]
        starts = {phase: index * count for index, phase in enumerate(PHASES)}
        cells = list(map(add, map(starts.__getitem__, columns["phase"]), owners))
        costs: dict[str, list[Any]] = {}
        empty = Cost()
        for metric in COST_METRICS:
            column, is_known = columns[metric.name], self._knows(metric)
            blank = getattr(empty, metric.name) if is_known else None
            totals = [blank] * (len(PHASES) * count)
            if is_known and column.count(blank) < len(column):
                add_into(totals, cells, column)
            costs |= {f"{p}.{metric.name}": totals[at : at + count] for p, at in starts.items()}
        return costs

    def _knows(self, metric: Metric) -> bool:
        return {"counted": self.counted, "timed": self.timed}.get(metric.known, True)

    def _records(
        self, kind: Any, chosen: Iterable[bool] | None, **more: Sequence[Any]
    ) -> tuple[Any, ...]:
        places = self.columns["place"]
        columns = {**self.columns, **more, "module": [place.branch.module for place in places]}
        if not self.timed:
            times = (name for name, each in METRICS.items() if each.known == "timed")
            columns |= dict.fromkeys(times, (None,) * len(places))
        return combine_rows(kind, rows_in(kind, columns, chosen))
