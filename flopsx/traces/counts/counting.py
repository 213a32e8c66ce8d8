"""Decides which of a trace's nested ops get a row, and counts those as a live profile would."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from flopsx.traces.reading.events import Events
from flopsx.traces.reading.labels import Label, Role
from flopsx.traces.reading.operands import Counted, Operand, operands_of


class Treatment(enum.Enum):
    COUNTED = enum.auto()  # its formula covers the ops within it
    OPAQUE = enum.auto()  # it has no formula, and the ops within it are listed too
    INNER = enum.auto()  # it is a view, or it only calls other ops


_TREATMENTS = {
    "formula": Treatment.COUNTED,
    "contraction": Treatment.COUNTED,
    "uncounted": Treatment.OPAQUE,
}


class _Lookup(dict[Label, Treatment]):
    def __init__(self, find: Callable[[Label], Treatment]) -> None:
        self._find = find

    def __missing__(self, label: Label) -> Treatment:
        return self.setdefault(label, self._find(label))


class Counting:
    """Without torch nothing is counted, and an op gets a row if it launches work or runs on a CPU.

    `import_error` then says why.
    """

    def __init__(self, events: Events) -> None:
        ops = [label for label in events.labels if label.role is Role.OP]
        self.has_shapes = any(label.inputs for label in ops)
        self.import_error: str | None = None
        self._rules: Any = None
        self._default = Treatment.INNER if events.work else Treatment.OPAQUE
        self.treatments = _Lookup(self._treatment_of)
        if ops:
            try:
                from flopsx.traces.counts.rules import Rules
            except ImportError as error:
                self.import_error = str(error).strip().splitlines()[0]
            else:
                self._rules = Rules(functools.partial(_operands_by_name, ops))

    @property
    def counts(self) -> bool:
        return self.has_shapes and self._rules is not None

    def family_of(self, label: Label) -> str | None:
        family: str | None = self._rules and self._rules.family_of(label.name)
        return family

    def cost_of(self, label: Label) -> Counted | None:
        operands = label.inputs and self._rules and operands_of(label.inputs)
        return self._rules.cost_of(label.name, operands) if operands else None

    def _treatment_of(self, label: Label) -> Treatment:
        if self._rules is None:
            return self._default
        found = self._rules.treatment_of(
            label.name, lambda: label.inputs and operands_of(label.inputs)
        )
        if found == "delegating":
            return self._default  # it gets a row only if it launches a kernel itself
        return _TREATMENTS.get(found, Treatment.INNER)


def _operands_by_name(ops: list[Label], name: str | None) -> list[tuple[Operand, ...]]:
    """Returns the recorded arguments of the op with this name, or of all ops."""
    chosen = (each.inputs for each in ops if each.inputs and name in (None, each.name))
    return list(filter(None, map(operands_of, chosen)))
