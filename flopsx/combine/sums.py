"""Adds up the ranks' tables by key, in memory that does not grow with the number of ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from operator import itemgetter, not_
from typing import Any

from flopsx.result.metrics import add_up
from flopsx.result.op import SHAPES_PER_OP, Op
from flopsx.result.tables import Columns, Combiner, combine_rows, combiners_of, row_table, rows_in

_Row = tuple[Any, ...]

# Tables and rows are combined this many at a time, which is far quicker than in pairs.
_BATCH = 32


class Sums:
    """The rows of many tables, combined by their keys.

    Most ranks have the same keys as the rank before. Such a run of tables is added a column at a
    time, and only the run's total is filed under its keys row by row.
    """

    def __init__(self, keys: Sequence[str], combiners: Mapping[str, Combiner]) -> None:
        self._keys, self._combiners = keys, combiners
        self._rows: defaultdict[_Row, list[_Row]] = defaultdict(list)
        self._run_keys: list[Sequence[Any]] = []
        self._run: list[list[Sequence[Any]]] = []

    def add(self, table: Columns) -> None:
        keys = [table[name] for name in self._keys]
        if keys != self._run_keys:
            self._end_run()
        self._run_keys = keys
        self._run.append([table[name] for name in self._combiners])
        if len(self._run) > _BATCH:
            self._run = [self._run_total()]

    def table(self) -> Columns:
        self._end_run()
        rows = list(self._totals())
        names = (*self._keys, *self._combiners)
        return {name: [row[at] for row in rows] for at, name in enumerate(names)}

    def _run_total(self) -> list[Sequence[Any]]:
        return list(map(_combined_columns, self._combiners.values(), zip(*self._run, strict=True)))

    def _end_run(self) -> None:
        if self._run:
            self._file(self._run_keys, self._run_total())
        self._run = []

    def _file(self, keys: list[Sequence[Any]], amounts: list[Sequence[Any]]) -> None:
        for key, row in zip(zip(*keys, strict=True), zip(*amounts, strict=True), strict=True):
            (rows := self._rows[key]).append(row)
            if len(rows) > _BATCH:
                rows[:] = [self._combined(rows)]

    def _totals(self) -> Iterable[_Row]:
        return (key + self._combined(rows) for key, rows in self._rows.items())

    def _combined(self, rows: Sequence[_Row]) -> _Row:
        columns = zip(self._combiners.values(), zip(*rows, strict=True), strict=True)
        return tuple([combine(column) for combine, column in columns]) if rows[1:] else rows[0]


def _combined_columns(combine: Combiner, columns: Sequence[Sequence[Any]]) -> Sequence[Any]:
    # Many columns are empty on all ranks: a phase without work, or a clock that is not used.
    if len(columns) == 1 or (not any(columns[0]) and columns.count(columns[0]) == len(columns)):
        return columns[0]
    return list(map(combine, zip(*columns, strict=True)))


class _ShapeSums(Sums):
    """Keeps each op's heaviest shapes, so that ranks whose inputs all differ cannot fill memory.

    Rows are filed by op, and each begins with its shapes. The row of pruned shapes has None there.
    """

    def __init__(self, keys: Sequence[str], combiners: Mapping[str, Combiner]) -> None:
        super().__init__([*(name for name in keys if name != "shapes"), "shapes"], combiners)
        self._calls_and_flops = [1 + list(combiners).index(name) for name in ("calls", "flops")]
        # An op keeps as many shapes as it has on any one rank, if that is over SHAPES_PER_OP.
        self._room: Counter[_Row] = Counter()
        self._last_keys: list[Sequence[Any]] = []
        self._targets: list[tuple[list[_Row], int]] = []

    def _file(self, keys: list[Sequence[Any]], amounts: list[Sequence[Any]]) -> None:
        if keys[:-1] != self._last_keys:
            self._last_keys, ops = keys[:-1], list(zip(*keys[:-1], strict=True))
            self._room |= Counter(ops)
            self._targets = [(self._rows[op], max(self._room[op], SHAPES_PER_OP)) for op in ops]
        given = zip(keys[-1], *amounts, strict=True)
        for (rows, room), row in zip(self._targets, given, strict=True):
            rows.append(row)
            # The rows beyond the room let a shape that first comes on a late rank catch up.
            if len(rows) > 2 * room + _BATCH:
                rows[:] = self._pruned(rows, room)

    def _totals(self) -> Iterable[_Row]:
        for op, rows in self._rows.items():
            yield from (op + row for row in self._pruned(rows, max(self._room[op], SHAPES_PER_OP)))

    def _pruned(self, rows: list[_Row], room: int) -> list[_Row]:
        if len(set(map(itemgetter(0), rows))) < len(rows):
            by_shapes = defaultdict(list)
            for row in rows:
                by_shapes[row[0]].append(row)
            rows = [self._joined(shapes, alike) for shapes, alike in by_shapes.items()]
        rest, rows = [row for row in rows if not row[0]], [row for row in rows if row[0]]
        # A row's weight is the sum of its shares of the calls and of the FLOPs, times a constant.
        calls, flops = self._calls_and_flops
        per_call, per_flop = (sum(map(itemgetter(at), rows)) or 1 for at in (flops, calls))
        rows.sort(key=lambda row: row[calls] * per_call + row[flops] * per_flop, reverse=True)
        rest += rows[room:]
        return [*rows[:room], self._joined(None, rest)] if rest else rows

    def _joined(self, shapes: Any, rows: list[_Row]) -> _Row:
        if len(rows) == 1:
            return (shapes, *rows[0][1:])
        _, *amounts = zip(*rows, strict=True)
        return (shapes, *map(add_up, amounts))


class OpSums:
    """Adds rows with shapes separately, since only those differ when ranks' inputs are uneven."""

    def __init__(self) -> None:
        combiners = combiners_of(Op)
        self._keys = [name for name in Op._fields if name not in combiners]
        self._plain, self._shaped = Sums(self._keys, combiners), _ShapeSums(self._keys, combiners)
        self._order: dict[_Row, int] = {}
        self._last: Columns = {}
        self._is_plain: list[bool] = []
        self._plain_part: dict[str, Sequence[Any]] = {}
        self._shaped_part: dict[str, Sequence[Any]] = {}

    def add(self, ops: Columns) -> None:
        self._order = self._order or {key: at for at, key in enumerate(self._keys_in(ops))}
        is_plain = list(map(not_, ops["shapes"]))
        # Most columns, such as the names, equal those of the rank before, and are split only once.
        known = self._last if is_plain == self._is_plain else {}
        for name, column in ops.items():
            if column != known.get(name):
                self._plain_part[name] = tuple(compress(column, is_plain))
                self._shaped_part[name] = tuple(compress(column, ops["shapes"]))
        self._last, self._is_plain = ops, is_plain
        self._plain.add(self._plain_part)
        self._shaped.add(self._shaped_part)

    def rows(self) -> tuple[Op, ...]:
        """The first rank's rows in their order, and then the rows that the first rank lacks."""
        both = (*rows_in(Op, self._shaped.table()), *rows_in(Op, self._plain.table()))
        ops = combine_rows(Op, both)  # each table may have a row for an op's further shapes
        order = [self._order.get(k, len(self._order)) for k in self._keys_in(row_table(Op, ops))]
        return tuple(op for _, op in sorted(zip(order, ops, strict=True), key=itemgetter(0)))

    def _keys_in(self, ops: Columns) -> Iterable[_Row]:
        return zip(*(ops[name] for name in self._keys), strict=True)
