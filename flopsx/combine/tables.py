"""Merges the ranks' ops and collectives."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from flopsx.combine.rank_tables import column
from flopsx.combine.sums import Columns, Row, Rows, Sums
from flopsx.result.op import Op, Shapes
from flopsx.result.rollup import layout_of
from flopsx.result.tuples import from_values

# An op keeps this many shapes, or as many as it has on any one rank. The others share a row.
_SHAPES_PER_OP = 16
# How many more it holds meanwhile, so that a shape which first comes on a late rank can catch up.
_CONTENDERS = 16
# Taking one op through many ranks keeps its rows in the processor's cache.
_RANKS_AT_ONCE = 32


class Table:
    """Rows of one kind: a named tuple of key fields and then metrics."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._key_names, metrics = layout_of(kind)
        self._sums = Sums(metrics)

    def add(self, records: Sequence[Any]) -> None:
        self._sums.add(
            [column(records, name) for name in self._key_names],
            [column(records, metric.name) for metric in self._sums.metrics],
        )

    def rows(self) -> list[Any]:
        totals = self._sums.totals().items()
        return [from_values(self._kind, key + amounts) for key, amounts in totals]


class OpTable:
    """Rows with shapes are kept apart, since only they differ between ranks with uneven inputs."""

    def __init__(self) -> None:
        self._plain, self._shaped = Table(Op), _ShapedTable()
        self._order: dict[Row, int] = {}

    def add(self, ops: Sequence[Any]) -> None:
        self._order = self._order or {_key_of(op): index for index, op in enumerate(ops)}
        self._plain.add([op for op in ops if op.shapes is None])
        self._shaped.add([op for op in ops if op.shapes is not None])

    def rows(self) -> list[Op]:
        """In the order of the first rank, and then those that it lacks."""
        both = Table(Op)  # each may have a row for an op's further shapes
        both.add([*self._shaped.rows(), *self._plain.rows()])
        return sorted(both.rows(), key=lambda op: self._order.get(_key_of(op), len(self._order)))


def _key_of(op: Any) -> Row:
    return tuple(getattr(op, name) for name in layout_of(Op)[0])


class _ShapedTable(Table):
    def __init__(self) -> None:
        super().__init__(Op)
        self._sums = _BoundedSums(self._key_names.index("shapes"))


class _Group:
    """The rows of one op in one module and phase. `rest` has the shapes that lost their row."""

    __slots__ = ("by_shapes", "rest", "room")

    def __init__(self) -> None:
        self.by_shapes: dict[Shapes, Rows] = {}
        self.rest: Rows = ()
        self.room = _SHAPES_PER_OP


class _BoundedSums(Sums):
    """Keeps each op's weightiest shapes, so that ranks whose inputs all differ cannot grow it."""

    def __init__(self, shapes_at: int) -> None:
        super().__init__(layout_of(Op)[1])
        self._at = shapes_at
        names = [metric.name for metric in self.metrics]
        self._weights = [itemgetter(names.index(name)) for name in ("calls", "flops")]
        self._groups: defaultdict[Row, _Group] = defaultdict(_Group)
        self._last_keys: Columns = []
        self._last_groups: list[_Group] = []
        self._pending: list[tuple[Sequence[Shapes], Iterator[Row]]] = []

    def _file(self, keys: Columns, amounts: Iterator[Row]) -> None:
        others = [*keys[: self._at], *keys[self._at + 1 :]]
        if others != self._last_keys:
            self._flush()
            self._last_keys = others
            self._last_groups = [self._groups[key] for key in zip(*others, strict=True)]
            for group, count in Counter(self._last_groups).items():
                group.room = max(group.room, count)
        self._pending.append((keys[self._at], amounts))
        if len(self._pending) == _RANKS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        by_position = (zip(*each, strict=True) for each in zip(*pending, strict=True))
        for group, shapes, rows in zip(self._last_groups, *by_position, strict=True):
            if shapes.count(shapes[0]) == len(shapes):
                shapes, rows = shapes[:1], (self._combined(rows),)
            self._append(group.by_shapes, shapes, rows)
            if len(group.by_shapes) >= group.room + _CONTENDERS:
                self._prune(group)

    def _gathered(self) -> Iterator[tuple[Row, Rows]]:
        self._flush()
        for key, group in self._groups.items():
            if len(group.by_shapes) > group.room:
                self._prune(group)
            for shapes, rows in (*group.by_shapes.items(), (None, group.rest)):
                if rows:
                    yield (*key[: self._at], shapes, *key[self._at :]), rows

    def _prune(self, group: _Group) -> None:
        shapes = list(group.by_shapes)
        rows = [
            each[0] if len(each) == 1 else self._combined(each) for each in group.by_shapes.values()
        ]
        calls, flops = (list(map(getter, rows)) for getter in self._weights)
        # The sum of its shares of the calls and of the FLOPs, times a constant.
        per_call, per_flop = sum(flops) or 1, sum(calls)
        weights = [a * per_call + b * per_flop for a, b in zip(calls, flops, strict=True)]
        lost = sorted(range(len(rows)), key=weights.__getitem__, reverse=True)[group.room :]
        group.rest = (self._combined([*group.rest, *map(rows.__getitem__, lost)]),)
        for index in lost:
            del group.by_shapes[shapes[index]]
