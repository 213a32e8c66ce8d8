"""Adds up the ranks' tables, row by row, without keeping any rank's table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import add, itemgetter, not_
from typing import Any

from flopsx.result.metrics import add_up
from flopsx.result.op import Op
from flopsx.result.tables import Columns, Combiner, combine_rows, combiners_of, row_table, rows_in

_Row = tuple[Any, ...]

# The rows of one key are combined this many at a time, which is far quicker than in pairs.
_BATCH = 16
# An op keeps this many shapes, or as many as it has on any one rank. The others share a row.
_SHAPES_PER_OP = 16
# An op holds this many more shapes meanwhile, so that one that comes on a late rank can catch up.
_CONTENDERS = 16


class Sums:
    """The rows of many tables, combined by their keys.

    Most ranks have the same keys as the rank before. Such a run of tables is added a column at a
    time, and only its total is filed row by row.
    """

    def __init__(self, keys: Sequence[str], combiners: Mapping[str, Combiner]) -> None:
        self._keys, self._combiners = keys, combiners
        self._rows: defaultdict[_Row, list[_Row]] = defaultdict(list)
        self._run_keys: list[Sequence[Any]] = []
        self._run: list[Sequence[Any]] = []

    def add(self, table: Columns) -> None:
        keys, amounts = [table[n] for n in self._keys], [table[n] for n in self._combiners]
        if keys == self._run_keys:
            self._run = list(map(_combined_columns, self._combiners.values(), self._run, amounts))
        else:
            self._end_run()
            self._run_keys, self._run = keys, amounts

    def table(self) -> Columns:
        self._end_run()
        names = (*self._keys, *self._combiners)
        rows = [key + self._combined(amounts) for key, amounts in self._filed()]
        return {name: [row[at] for row in rows] for at, name in enumerate(names)}

    def _end_run(self) -> None:
        if self._run_keys:
            self._file(self._run_keys, zip(*self._run, strict=True))
        self._run_keys = self._run = []

    def _file(self, keys: list[Sequence[Any]], amounts: Iterable[_Row]) -> None:
        for key, row in zip(zip(*keys, strict=True), amounts, strict=True):
            self._append(self._rows[key], row)

    def _filed(self) -> Iterable[tuple[_Row, list[_Row]]]:
        return self._rows.items()

    def _append(self, rows: list[_Row], row: _Row) -> None:
        rows.append(row)
        if len(rows) >= _BATCH:
            rows[:] = [self._combined(rows)]

    def _combined(self, rows: Sequence[_Row]) -> _Row:
        if len(rows) == 1:
            return rows[0]
        columns = zip(self._combiners.values(), zip(*rows, strict=True), strict=True)
        return tuple([combine(column) for combine, column in columns])


def _combined_columns(combine: Combiner, first: Sequence[Any], second: Sequence[Any]) -> Any:
    if not any(second) and first == second:  # a phase without work, or a clock that is not used
        return first
    if combine is add_up and None not in first and None not in second:
        return list(map(add, first, second))
    return list(map(combine, zip(first, second, strict=True)))


class _Shapes(defaultdict[Any, list[_Row]]):
    """The amounts of one op in one module and phase, by shapes. None has those that were pruned."""

    room = _SHAPES_PER_OP


class _ShapeSums(Sums):
    """Keeps each op's heaviest shapes, so that ranks whose inputs all differ cannot grow it."""

    def __init__(self, keys: Sequence[str], combiners: Mapping[str, Combiner]) -> None:
        super().__init__([*(name for name in keys if name != "shapes"), "shapes"], combiners)
        self._ops: defaultdict[_Row, _Shapes] = defaultdict(lambda: _Shapes(list))
        self._last_keys: list[Sequence[Any]] = []
        self._last_ops: list[_Shapes] = []

    def _file(self, keys: list[Sequence[Any]], amounts: Iterable[_Row]) -> None:
        if keys[:-1] != self._last_keys:
            self._last_keys, rows = keys[:-1], list(zip(*keys[:-1], strict=True))
            self._last_ops = list(map(self._ops.__getitem__, rows))
            for key, count in Counter(rows).items():
                self._ops[key].room = max(self._ops[key].room, count)
        for op, shapes, row in zip(self._last_ops, keys[-1], amounts, strict=True):
            self._append(op[shapes], row)
            if len(op) > op.room + _CONTENDERS:
                self._prune(op)

    def _filed(self) -> Iterator[tuple[_Row, list[_Row]]]:
        for key, op in self._ops.items():
            self._prune(op)
            yield from (((*key, shapes), rows) for shapes, rows in op.items() if rows)

    def _prune(self, op: _Shapes) -> None:
        rest = op.pop(None, [])
        shapes, rows = list(op), list(map(self._combined, op.values()))
        at = list(self._combiners).index
        calls, flops = (list(map(itemgetter(at(name)), rows)) for name in ("calls", "flops"))
        # A weight is the sum of a row's shares of the calls and of the FLOPs, times a constant.
        per_call, per_flop = sum(flops) or 1, sum(calls)
        weights = [a * per_call + b * per_flop for a, b in zip(calls, flops, strict=True)]
        for index in sorted(range(len(rows)), key=weights.__getitem__, reverse=True)[op.room :]:
            rest.append(rows[index])
            del op[shapes[index]]
        op[None] = rest and [self._combined(rest)]


class OpSums:
    """Adds rows with shapes separately, since only those differ when ranks' inputs are uneven."""

    def __init__(self) -> None:
        combiners = combiners_of(Op)
        self._keys = [name for name in Op._fields if name not in combiners]
        self._plain, self._shaped = Sums(self._keys, combiners), _ShapeSums(self._keys, combiners)
        self._order: dict[_Row, int] = {}

    def add(self, ops: Columns) -> None:
        self._order = self._order or {key: at for at, key in enumerate(self._keys_in(ops))}
        is_plain = list(map(not_, ops["shapes"]))
        for sums, chosen in ((self._plain, is_plain), (self._shaped, ops["shapes"])):
            sums.add({name: tuple(compress(column, chosen)) for name, column in ops.items()})

    def rows(self) -> tuple[Op, ...]:
        """The first rank's rows in their order, and then the rows that it lacks."""
        both = (*rows_in(Op, self._shaped.table()), *rows_in(Op, self._plain.table()))
        ops = combine_rows(Op, both)  # each table may have a row for an op's further shapes
        order = [self._order.get(k, len(self._order)) for k in self._keys_in(row_table(Op, ops))]
        return tuple(op for _, op in sorted(zip(order, ops, strict=True), key=itemgetter(0)))

    def _keys_in(self, ops: Columns) -> Iterable[_Row]:
        return zip(*(ops[name] for name in self._keys), strict=True)
