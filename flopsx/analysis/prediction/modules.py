"""Gives a profile from the meta device the predicted times of its ops and modules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import TypeVar

from flopsx.analysis.prediction.step import PHASE_INDEX, SEQUENTIAL_PHASES, Prediction, predict
from flopsx.analysis.roofline import Roofline
from flopsx.result.cost import PHASES
from flopsx.result.grouping import sum_by_key
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData
from flopsx.result.tables import module_names, node_table, nodes_in, with_descendants

_Profile = TypeVar("_Profile", bound=ProfileData)


def with_predicted_times(profile: _Profile) -> _Profile:
    """Returns a copy in which the predicted times of the modules add up to those of the steps."""
    if profile.wall_seconds is not None:
        return profile
    prediction, _ = predict(profile, Roofline(profile))
    if prediction is None:
        ops = tuple(op._replace(predicted_seconds=None) for op in profile.ops)
        return replace(profile, ops=ops, total=_timed(profile.total, None))
    ops = tuple(_timed_ops(profile.ops, prediction))
    own = sum_by_key(((op.module, op.phase), op.predicted_seconds or 0.0) for op in ops)
    # Waits for other devices lie outside any module.
    for phase, each in zip(cycle(SEQUENTIAL_PHASES), prediction.phase_times):
        own[None, phase] += max(0.0, each.estimate.seconds - each.working)
    return replace(profile, ops=ops, total=_timed(profile.total, own))


def _timed_ops(ops: Sequence[Op], prediction: Prediction) -> Iterator[Op]:
    """Gives each op its device time, plus an equal part per call of any wait for the host."""
    times = [(PHASE_INDEX[op.phase], prediction.model.seconds(op)) for op in ops]
    device, calls = sum_by_key(times), sum_by_key((PHASE_INDEX[op.phase], op.calls) for op in ops)
    count = len(SEQUENTIAL_PHASES)
    working = sum_by_key((n % count, each.working) for n, each in enumerate(prediction.phase_times))
    for op, (index, seconds) in zip(ops, times, strict=True):
        if working[index] > device[index] and calls[index]:
            seconds += (working[index] - device[index]) * op.calls / calls[index]
        elif seconds:
            seconds = seconds * working[index] / device[index]
        yield op._replace(predicted_seconds=seconds)


def _timed(total: Node, own: dict[tuple[str | None, str], float] | None) -> Node:
    """Returns the tree with `own` as the nodes' own predicted times. None removes the times."""
    table = node_table(total)
    names = module_names(table)
    for phase in PHASES:
        times = [None if own is None else own.get((name, phase), 0.0) for name in names]
        table[f"own.{phase}.predicted_seconds"] = times
        table[f"{phase}.predicted_seconds"] = with_descendants(times, table["parent"])
    return nodes_in(table)[0]
