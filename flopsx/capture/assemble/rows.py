"""The rows of the extension's table, as columns by name.

A row is an op's, a collective's, or a scope's *account*, which has its calls and all its host time.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from flopsx.capture.assemble.fused_layers import divide_fused_layers
from flopsx.capture.assemble.places import Place
from flopsx.capture.assemble.shared_time import share_time
from flopsx.capture.modules.sites import Region
from flopsx.result.cost import COST_METRICS, NO_COST
from flopsx.result.metrics import METRICS, Metric
from flopsx.result.op import Op
from flopsx.result.ranks import Collective, Transfer
from flopsx.result.rollup import ByPhase, combine_rows, costs_by
from flopsx.result.tuples import from_columns

if TYPE_CHECKING:
    from flopsx.capture._native import Columns


@dataclass(frozen=True)
class Rows:
    columns: Mapping[str, Sequence[Any]]
    counted: bool
    timed: bool

    @staticmethod
    def of_snapshot(given: "Columns", places: Mapping[int, Place], counted: bool) -> "Rows":
        columns: dict[str, Sequence[Any]] = dict(given)
        columns["place"] = list(map(places.__getitem__, given["scope"]))
        products = zip(given["macs"], given["other_flops"], strict=True)
        columns["flops"] = [2 * macs + other for macs, other in products]
        columns["predicted_seconds"] = columns["shared_seconds"] = (None,) * len(given["scope"])
        if any(place.kernel is not None for place in places.values()):
            columns = share_time(columns)
        columns = divide_fused_layers(columns)
        columns["is_account"] = [name is None for name in columns["name"]]
        return Rows(columns, counted, not _ran_on_meta(columns))

    def where(self, chosen: Sequence[bool]) -> "Rows":
        if all(chosen):
            return self
        kept = {name: list(compress(column, chosen)) for name, column in self.columns.items()}
        return replace(self, columns=kept)

    def outside(self, regions: Collection[Region]) -> "Rows":
        if not regions:
            return self
        left_out = frozenset(regions)
        return self.where([left_out.isdisjoint(place.regions) for place in self.columns["place"]])

    def accounts(self) -> Iterable[tuple[Place, str, int]]:
        """The place, phase and calls of each."""
        rows = zip(*(self.columns[name] for name in ("place", "phase", "calls")), strict=True)
        return compress(rows, self.columns["is_account"])

    def ops(self) -> tuple[Op, ...]:
        rows = zip(self.columns["name"], self.columns["accuracy"], strict=True)
        return self._records(Op, [name is not None and kind != "collective" for name, kind in rows])

    def collectives(self) -> tuple[Collective, ...]:
        return self._communication(Collective, "calls")

    def transfers(self) -> tuple[Transfer, ...]:
        return self._communication(Transfer, "busy_seconds")

    def _communication(self, kind: Any, needed: str) -> tuple[Any, ...]:
        if "collective" not in self.columns["accuracy"]:
            return ()
        rows = self.where([each == "collective" for each in self.columns["accuracy"]])
        sizes = [(shapes[0][0] or None) if shapes else None for shapes in rows.columns["shapes"]]
        rows = replace(rows, columns={**rows.columns, "group_size": sizes})
        return rows._records(kind, [value is not None for value in rows.columns[needed]])

    def costs_by(
        self, owners: Iterable[int], count: int, links: Mapping[int, Iterable[int]]
    ) -> tuple[ByPhase, ByPhase]:
        """Without and with their parts, given the number of an owner for each row."""
        columns = dict(self.columns)
        # An account has the host time of its ops already.
        timed = zip(columns["name"], columns["host_seconds"], strict=True)
        columns["host_seconds"] = [seconds if name is None else 0.0 for name, seconds in timed]
        if "collective" in columns["accuracy"]:
            # A collective's bytes go between ranks, and its kernels have rows of their own.
            for name, blank in (("bytes", 0), ("kernel_seconds", None), ("busy_seconds", None)):
                pairs = zip(columns["accuracy"], columns[name], strict=True)
                columns[name] = [blank if kind == "collective" else each for kind, each in pairs]
        unknown: dict[str, Any] = {
            each.name: None for each in COST_METRICS if not self._knows(each)
        }
        known = {name: column for name, column in columns.items() if name not in unknown}
        nothing = replace(NO_COST, **unknown) if unknown else NO_COST
        return costs_by(owners, count, known, nothing, links)

    def _knows(self, metric: Metric) -> bool:
        return {"counted": self.counted, "timed": self.timed}.get(metric.known, True)

    def _records(self, kind: Any, chosen: Sequence[bool]) -> tuple[Any, ...]:
        columns = dict(self.columns)
        columns["module"] = [place.branch.module for place in self.columns["place"]]
        if not self.timed:
            times = (name for name, each in METRICS.items() if each.known == "timed")
            columns |= dict.fromkeys(times, (None,) * len(chosen))
        return combine_rows(kind, from_columns(kind, columns, chosen))


def _ran_on_meta(columns: Mapping[str, Sequence[Any]]) -> bool:
    """Whether most of the work was only pretended, so that times say nothing."""
    if "meta" not in columns["device"]:
        return False
    lead = 0
    for device, dtype, flops, moved in zip(
        *(columns[name] for name in ("device", "dtype", "flops", "bytes")), strict=True
    ):
        if dtype is not None:  # a declared cost has no device of its own
            lead += flops + moved if device == "meta" else -flops - moved
    return lead > 0
