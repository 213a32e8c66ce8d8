"""Subtracts the extra time of a warm-up step from a profile."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from flopsx.result.cost import PHASES
from flopsx.result.metrics import METRICS, device_seconds_of
from flopsx.result.steps import WarmUp
from flopsx.result.tables import node_table, tree_of

_Profile = TypeVar("_Profile", bound=Any)
_HOST = "host_seconds"
_ON_DEVICE = [
    name
    for name, each in METRICS.items()
    if each.unit == "seconds" and name not in (_HOST, "predicted_seconds")
]


def without_warm_up(profile: _Profile) -> _Profile:
    """Return a profile whose warm-up step took a usual step's time. Its counts are the same."""
    warm_up: WarmUp | None = profile.warm_up
    if warm_up is None or profile.wall_seconds is None:
        return profile
    listed = {each[:3]: each[3:] for each in warm_up.excesses}
    table: dict[str, Sequence[Any]] = node_table(profile.total)
    names = [None, *table["name"][1:]]
    # The times of each op and module on the host and on the device.
    times: defaultdict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for row in (*profile.ops, *profile.collectives):
        pair = times[row.module, row.phase, row.name]
        pair[0] += row.host_seconds or 0.0
        pair[1] += device_seconds_of(row) or 0.0
    for name, node in zip(names, (profile.total, *profile.total.descendants()), strict=True):
        for phase in PHASES:
            own = getattr(node.own, phase)
            times[name, phase, None] = [own.host_seconds or 0.0, device_seconds_of(own) or 0.0]
    unlisted = listed.get((None, None, None), (0.0, 0.0))
    others = [pair for key, pair in times.items() if key[2] is None and key not in listed]
    rest = [_kept(sum(pair[at] for pair in others), unlisted[at]) for at in (0, 1)]

    def factors(*key: Any) -> dict[str, float]:
        excess, whole = listed.get(key), times[key]
        host, device = (_kept(whole[at], excess[at]) if excess else rest[at] for at in (0, 1))
        return {_HOST: host, **dict.fromkeys(_ON_DEVICE, device if whole[1] else host)}

    def shortened(row: Any) -> Any:
        found = factors(row.module, row.phase, row.name).items()
        return row._replace(**{n: f * getattr(row, n) for n, f in found if getattr(row, n, None)})

    for phase in PHASES:
        by_node = [factors(name, phase, None) for name in names]
        for metric in (_HOST, *_ON_DEVICE):
            pairs = zip(table[f"own.{phase}.{metric}"], by_node, strict=True)
            table[f"own.{phase}.{metric}"] = [each and each * of[metric] for each, of in pairs]
    run, lost, data = profile.run, warm_up.wall_seconds, warm_up.data_seconds
    steady: _Profile = replace(
        profile,
        warm_up=None,
        total=tree_of(table),
        ops=tuple(map(shortened, profile.ops)),
        collectives=tuple(map(shortened, profile.collectives)),
        wall_seconds=max(0.0, profile.wall_seconds - lost),
        garbage_seconds=profile.garbage_seconds
        and max(0.0, profile.garbage_seconds - warm_up.garbage_seconds),
        run=run
        and run._replace(
            training=max(0.0, run.training - max(0.0, lost - data)), data=max(0.0, run.data - data)
        ),
    )
    return steady


def _kept(whole: float, excess: float) -> float:
    return max(0.0, 1 - excess / whole) if whole > 0 else 1.0
