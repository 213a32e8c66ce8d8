"""Gives a profile from the meta device the predicted times of its ops and modules."""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

from flopsx.analysis.prediction.step import STRETCH_OF, Prediction, predict
from flopsx.analysis.roofline import Roofline
from flopsx.result.cost import PHASES
from flopsx.result.node import Node
from flopsx.result.profile import ProfileData
from flopsx.result.tables import node_table, nodes_in, with_descendants

_Profile = TypeVar("_Profile", bound=ProfileData)
_Times = dict[tuple[str | None, str], float]


def with_predicted_times(profile: _Profile) -> _Profile:
    """They add up to those of its steps. Waits for other devices lie outside any module."""
    if profile.wall_seconds is not None:
        return profile
    prediction, _ = predict(profile, Roofline(profile))
    if prediction is None:
        if profile.total.all_phases.predicted_seconds is None:
            return profile
        ops = tuple(op._replace(predicted_seconds=None) for op in profile.ops)
        return replace(profile, ops=ops, total=_timed(profile.total, None))

    times = _op_times(profile, prediction)
    own: _Times = {}
    for op, seconds in zip(profile.ops, times, strict=True):
        own[op.module, op.phase] = own.get((op.module, op.phase), 0.0) + seconds
    for phase, stretch in zip(
        ("forward", "backward", "optimizer"), prediction.stretches, strict=False
    ):
        waiting = max(0.0, stretch.estimate.seconds - stretch.working)
        own[None, phase] = own.get((None, phase), 0.0) + waiting
    pairs = zip(profile.ops, times, strict=True)
    ops = tuple(op._replace(predicted_seconds=seconds) for op, seconds in pairs)
    return replace(profile, ops=ops, total=_timed(profile.total, own))


def _op_times(profile: ProfileData, prediction: Prediction) -> list[float]:
    """Where the device waits for the host, each call has an equal part of that."""
    times = list(map(prediction.op_times.seconds, profile.ops))
    count = len(set(STRETCH_OF.values()))
    working = [sum(each.working for each in prediction.stretches[i::count]) for i in range(count)]
    device, calls = [0.0] * count, Counter[int]()
    for op, seconds in zip(profile.ops, times, strict=True):
        device[STRETCH_OF[op.phase]] += seconds
        calls[STRETCH_OF[op.phase]] += op.calls

    def stretched(seconds: float, op_calls: int, index: int) -> float:
        if working[index] > device[index] and calls[index]:
            return seconds + (working[index] - device[index]) * op_calls / calls[index]
        return seconds and seconds * working[index] / device[index]

    pairs = zip(profile.ops, times, strict=True)
    return [stretched(seconds, op.calls, STRETCH_OF[op.phase]) for op, seconds in pairs]


def _timed(total: Node, own: _Times | None) -> Node:
    """The tree with these own times as its predicted ones, or with none."""
    table = node_table(total)
    names = (None, *table["name"][1:])
    for phase in PHASES:
        times = [None if own is None else own.get((name, phase), 0.0) for name in names]
        table[f"own.{phase}.predicted_seconds"] = times
        table[f"{phase}.predicted_seconds"] = with_descendants(times, table["parent"])
    return nodes_in(table)[0]
