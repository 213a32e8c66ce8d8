"""Turns the totals of a trace into the nodes, ops and collectives of a profile."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from flopsx.hardware.kernels import kernel_family, uses_tf32
from flopsx.result.cost import PHASES, Cost, total_cost
from flopsx.result.environment import BACKLOG
from flopsx.result.node import SIZES, Node
from flopsx.result.op import SHAPES_PER_OP, Op
from flopsx.result.ranks import Collective
from flopsx.result.tables import COST_COLUMNS, combine_rows, nodes_in, tree_of
from flopsx.traces import intervals
from flopsx.traces.accounts import Account, Call, Ledger, Module, Row
from flopsx.traces.counts.counting import Counting
from flopsx.traces.names import name_modules

_COUNTS = ("macs", "flops", "bytes", "masked_macs")
# Work of these families has no arithmetic that could be missing.
_WITHOUT_ARITHMETIC = ("communication", "copy", "fill")


def seconds(nanoseconds: int | None) -> Any:
    return None if nanoseconds is None else max(0, nanoseconds) / 1e9


class Tables:
    def __init__(self, ledger: Ledger, counting: Counting, device_type: str | None) -> None:
        """`device_type` is None if the trace has no work on a device."""
        self._ledger, self._counting, self._device_type = ledger, counting, device_type
        self._named = name_modules(ledger.top)
        self._numbers: dict[Module | None, int] = {
            module: at for at, each in enumerate(self._named) for module in each.modules
        }
        self._numbers[None] = 0
        zero = 0 if counting.counts else None
        # Beside kernel times, host time must not stand in for work that launched nothing.
        idle = 0.0 if device_type else None
        self._nothing = Cost(zero, zero, zero, kernel_seconds=idle, busy_seconds=idle)
        self._tf32: Counter[tuple[bool, bool]] = Counter()
        self.macs_in_first_step = 0
        self._ops: list[Op] = []
        # Each account's cost, by phase: a fused backward op also adds to recompute.
        self._costs = {each: self._costs_of(each) for each in ledger.accounts.values()}

    def name_of(self, account: Account) -> str | None:
        return self.name_of_module(account.module)

    def name_of_module(self, module: Module | None) -> str | None:
        return self._named[at].name if (at := self._numbers[module]) else None

    def used_tf32(self, is_convolution: bool) -> bool:
        """Whether most of the time of float32 products or convolutions was in TF32 kernels."""
        return self._tf32[is_convolution, True] > self._tf32[is_convolution, False]

    def ops(self) -> tuple[Op, ...]:
        """As in a live profile, an op's rarer shapes share a row."""
        alike = defaultdict(list)
        for op in combine_rows(Op, self._ops):
            alike[op.name, op.module, op.phase, op.dtype, op.device].append(op)
        ranked = (sorted(ops, key=lambda op: -(op.seconds or 0)) for ops in alike.values())
        kept = (
            op if at < SHAPES_PER_OP else op._replace(shapes=None)
            for ops in ranked
            for at, op in enumerate(ops)
        )
        return combine_rows(Op, kept)

    def collectives(self, group_size: int | None) -> tuple[Collective, ...]:
        """`group_size` stands in where a call has none."""
        calls = (each for each in self._ledger.totals if type(each) is Call)
        rows = (
            Collective(
                call.message.name or "unknown",
                self.name_of(call.account),
                call.account.phase,
                call.message.group_size or group_size,
                call.calls,
                0 if call.message.name == "barrier" else call.message.bytes,
                seconds(call.host),
                None,
                seconds(call.kernel),
                seconds(call.busy),
                call.message.group,
                call.message.sequence,
            )
            for call in calls
            if call.message.name or call.kernel is not None
        )
        return combine_rows(Collective, rows)

    def total(self) -> Node:
        owned: list[list[Account]] = [[] for _ in self._named]
        for account in self._costs:
            owned[self._numbers[account.module]].append(account)
        calls = [
            sum(
                each.calls
                for each in accounts
                if (each.phase, each.module) == ("forward", node.modules[0])
            )
            for node, accounts in zip(self._named, owned, strict=True)
        ]
        calls[0] = sum(
            count for node, count in zip(self._named, calls, strict=True) if node.parent == 0
        )
        return tree_of(
            {
                **self._columns("own.", owned),
                **_unknown_fields(len(owned)),
                "name": [each.name for each in self._named],
                "parent": [each.parent for each in self._named],
                "type": [each.modules[0].type for each in self._named],
                "calls": calls,
            }
        )

    def regions(self) -> tuple[Node, ...]:
        whole: defaultdict[str, list[Account]] = defaultdict(list)
        for account in self._costs:
            for name in account.regions:
                whole[name].append(account)
        own = [
            [each for each in all_of if each.regions[-1] == name] for name, all_of in whole.items()
        ]
        calls = [sum(each.region_calls for each in its if each.phase != "recompute") for its in own]
        # As in a live profile, a region's own cost leaves out the modules that it called.
        own = [[each for each in its if each.region_calls or not each.module] for its in own]
        return nodes_in(
            {
                **self._columns("", list(whole.values())),
                **self._columns("own.", own),
                **_unknown_fields(len(whole)),
                "name": list(whole),
                "parent": [None] * len(whole),
                "type": ["region"] * len(whole),
                "calls": calls,
            }
        )

    def _columns(self, prefix: str, groups: Iterable[list[Account]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {prefix + name: [] for name in COST_COLUMNS}
        for accounts in groups:
            sums = {}
            for phase in PHASES:
                parts = (self._costs[each].get(phase) for each in accounts)
                sums[phase] = total_cost([self._nothing, *filter(None, parts)])
            for name, metric in COST_COLUMNS.items():
                columns[prefix + name].append(getattr(sums[name.partition(".")[0]], metric.name))
        return columns

    def _costs_of(self, account: Account) -> dict[str, Cost]:
        ops = [op for row in account.rows.values() for op in self._ops_of(row)]
        self._ops += ops
        costs = {}
        for phase in {account.phase, *(op.phase for op in ops)}:
            parts = [
                Cost(
                    op.macs,
                    op.flops,
                    op.bytes,
                    0.0,
                    device_wait_seconds=0.0,
                    kernel_seconds=op.kernel_seconds,
                )
                for op in ops
                if op.phase == phase
            ]
            costs[phase] = total_cost([self._nothing, *parts])
        busy = [row.busy for row in account.rows.values() if row.busy is not None]
        costs[account.phase] += Cost(
            macs=None,
            flops=None,
            bytes=None,
            host_seconds=seconds(account.host),
            device_wait_seconds=seconds(account.idle),
            busy_seconds=seconds(sum(busy) if busy else None),
        )
        return costs

    def _ops_of(self, row: Row) -> Iterator[Op]:
        counted, family = self._counting.cost_of(row.label), self._family_of(row)
        is_exact = family in _WITHOUT_ARITHMETIC and not row.label.name.startswith("aten::")
        op = Op(
            name=row.label.name,
            module=self.name_of(row.account),
            phase=row.account.phase,
            dtype=None,
            device=self._device_type if self._device_type and row.is_on_device else "cpu",
            shapes=None,
            accuracy="exact" if is_exact else "uncounted",
            calls=row.calls,
            **dict.fromkeys(_COUNTS, self._nothing.macs),
            host_seconds=seconds(row.host),
            kernel_seconds=seconds(row.kernel) or self._nothing.kernel_seconds,
            family=family,
        )
        if counted is None:
            yield op
            return

        def scaled(counts: Iterable[int]) -> dict[str, Any]:
            return {name: each * row.calls for name, each in zip(_COUNTS, counts, strict=True)}

        accuracy = "upper bound" if counted.is_upper_bound else "exact"
        op = op._replace(dtype=counted.dtype, shapes=counted.shapes, accuracy=accuracy)
        yield op._replace(**scaled(counted.counts))
        if counted.recomputed[0]:
            untimed = op._replace(host_seconds=0.0, kernel_seconds=self._nothing.kernel_seconds)
            yield untimed._replace(phase="recompute", calls=0, **scaled(counted.recomputed))
        self.macs_in_first_step += counted.counts[0] * row.first_calls
        if counted.dtype == "float32" and counted.counts[0] and row.kernel:
            by_cudnn = family in ("convolution", "recurrent")
            self._tf32[by_cudnn, uses_tf32(row.main_kernel)] += row.kernel

    def _family_of(self, row: Row) -> str | None:
        """An op without a cost rule gets the family of its longest kernel."""
        name = row.label.name
        if name == f"kernel::{BACKLOG}":
            return BACKLOG
        if family := self._counting.family_of(row.label):
            return family
        if kernel_family(name) == "communication":
            return "communication"
        family = kernel_family(row.main_kernel and intervals.short_name(row.main_kernel)[0])
        return None if family in ("copy", "fill") and not name.startswith("kernel::") else family


def _unknown_fields(count: int) -> dict[str, list[Any]]:
    unknown = (*SIZES, "local_params", "memory", "output_shapes")
    return {**{name: [None] * count for name in unknown}, "fingerprints": [()] * count}
