"""How far this rank has come in each of its process groups. Nothing here communicates."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import distributed as dist

from flopsx.capture.native import native
from flopsx.result.parts.hang import Call, GroupState

_CALLS_KEPT = 4  # on each side of the last one that was reached


def group_states(recording: native.Recording) -> tuple[GroupState, ...]:
    """The group whose collective was reached last comes first."""
    logged: defaultdict[tuple[str, int, bool], list[tuple[Call, bool]]] = defaultdict(list)
    latest: dict[tuple[str, int, bool], int] = {}
    for order, call in enumerate(native.latest_collectives(recording)):
        name, peer, kind, number, size, is_reached = call
        logged[key := (name, peer, kind == "send")].append((Call(number, kind, size), is_reached))
        latest |= {key: order} if is_reached else {}
    states = {}
    for group, name in _groups().items():
        members, issued = tuple(dist.get_process_group_ranks(group)), 0
        with contextlib.suppress(RuntimeError):  # the back end does not count
            issued = group._get_sequence_number_for_group()
        states[name, -1, False] = _state(name, members, issued, logged[name, -1, False])
        for (its, peer, sends), calls in list(logged.items()):
            if its == name and 0 <= peer < len(members):
                pair = (dist.get_rank(), members[peer])[:: 1 if sends else -1]
                label = f"{name} ({pair[0]} to {pair[1]})"
                states[its, peer, sends] = _state(label, pair, 0, calls)
    return tuple(states[key] for key in sorted(states, key=lambda key: -latest.get(key, -1)))


def shortest_timeout() -> float:
    """The seconds after which a back end would end the job."""
    return min(_timeouts(), default=math.inf)


def _timeouts() -> Iterator[float]:
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # the back end has none
            for device in group._device_types:
                yield group._get_backend(device).options._timeout.total_seconds()


def _groups() -> dict[Any, str]:
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    return dict(dist.distributed_c10d._world.pg_names)


def _state(
    name: str, members: tuple[int, ...], issued: int, logged: list[tuple[Call, bool]]
) -> GroupState:
    issued = max(issued, logged[-1][0].number if logged else 0)
    unreached = (call.number - 1 for call, is_reached in logged if not is_reached)
    reached = min(unreached, default=issued)
    near = {call.number: call for call, _ in logged if abs(call.number - reached) < _CALLS_KEPT}
    return GroupState(name, members, reached, tuple(near.values()))
