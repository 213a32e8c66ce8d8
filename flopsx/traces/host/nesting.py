"""Puts the host's events in order, and marks what only later events reveal about each."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.traces.reading.events import Events
from flopsx.traces.reading.labels import Label, Role

# An event's marks.
ON_DEVICE = 1  # work was launched within it
LAUNCHES = 2  # it launched work itself
REDISPATCHED = 4  # autocast or a tensor subclass replaced this op with the calls within it
RECOMPUTES = 8
UPDATES = 16
MAY_HAVE_STOPPED = 32  # recomputation may have ended as this op saved its inputs, before it ran

_BACKWARD = (Role.NODE, Role.ACCUMULATION)


class Nesting(NamedTuple):
    """`order` has the events' numbers by start, parents first. The others are indexed by number."""

    order: "array[int]"
    depths: "array[int]"
    marks: bytearray


@dataclass(slots=True)
class _Node:
    """The events within a backward node, from the first that looks like a forward pass."""

    events: list[int] = field(default_factory=list)
    with_gradients: int = 0  # how many of them lead up to the last op that ran with gradients on
    ends_without: bool = False
    last_op: int = -1  # the last op with gradients on, unless an op within it shows that it ran


class _Open(NamedTuple):
    end: int
    number: int
    role: Role
    op: int  # the number of the innermost op, or -1
    is_in_op: bool
    is_in_model: bool  # in a module or a backward pass
    node: _Node | None


_OUTSIDE = _Open(1 << 63, -1, Role.OTHER, -1, False, False, None)


def nest(events: Events, advance: Callable[[float], None]) -> Nesting:
    """Also shortens each event to end within its parent, since the times were rounded."""
    host, count = events.host, len(events.host) // 6
    order = _by_start(host)
    depths, marks = array("I", bytes(4 * count)), bytearray(count)
    labels = events.labels
    roles, names = [each.role for each in labels], [each.name for each in labels]
    with_work = set(events.work[4::5])
    stacks = [[_OUTSIDE] for _ in range(events.thread_count)]
    updates = _Updates(marks)
    op_role, launch_role, new = Role.OP, Role.LAUNCH, tuple.__new__

    def close(frame: _Open, thread: int) -> None:
        if frame.role is Role.UPDATE:
            updates.end(thread)
        elif frame.node and frame.role is Role.NODE and frame.node.ends_without:
            # Checkpointing runs a forward pass, and then the node's own work without gradients.
            # Under create_graph, that work has gradients too.
            for each in frame.node.events[: frame.node.with_gradients]:
                marks[each] |= RECOMPUTES
            if (last := frame.node.last_op) >= 0 and not marks[last] & ON_DEVICE:
                marks[last] |= MAY_HAVE_STOPPED

    for position, number in enumerate(order):
        if not position & 0xFFFF:
            advance(position / count)
        start, end, thread, label, sequence, second = host[6 * number : 6 * number + 6]
        stack = stacks[thread]
        while (top := stack[-1])[0] <= start and top[0] < end:
            if stack.pop()[2] is not op_role:
                close(top, thread)
        limit, _, _, op, is_in_op, is_in_model, node = top
        if end > limit:
            end = host[6 * number + 1] = limit
        depths[number], role = len(stack), roles[label]
        if role is launch_role:
            if second or sequence in with_work:
                if op >= 0:
                    marks[op] |= LAUNCHES
                for frame in reversed(stack[1:]):
                    if marks[frame[1]] & ON_DEVICE:
                        break
                    marks[frame[1]] |= ON_DEVICE
            continue

        if op >= 0:
            outer = host[6 * op + 3]
            is_same = names[label] == names[outer] and _replaces(labels[label], labels[outer])
            if is_same or role is Role.SUBCLASS:
                marks[op] |= REDISPATCHED
        if node and role is op_role and names[label] != "aten::detach":
            node.last_op = number if sequence >= 0 else -1 if op == node.last_op else node.last_op
        if role in _BACKWARD:
            if node:
                node.ends_without = True
            updates.note_model(is_backward=True)
            is_in_op, is_in_model, op = False, True, -1
            node = _Node() if role is Role.NODE else None
        elif not is_in_op:
            has_gradients = sequence >= 0
            if node and (node.events or has_gradients or role is Role.MODULE):
                node.events.append(number)
                if has_gradients:
                    node.with_gradients, node.ends_without = len(node.events), False
                elif role is op_role:
                    node.ends_without = True
            if role is Role.MODULE:
                updates.note_model(is_backward=False)
                is_in_model = True
            elif not (is_in_model or has_gradients):
                updates.note(thread, number, role)
            is_in_op = has_gradients or role is op_role
        op = number if role is op_role else op
        stack.append(new(_Open, (end, number, role, op, is_in_op, is_in_model, node)))
    for thread, stack in enumerate(stacks):
        for frame in reversed(stack):
            close(frame, thread)
    return Nesting(order, depths, marks)


def _replaces(inner: Label, outer: Label) -> bool:
    """Whether an op's call of its own name is the real one, as after autocast's conversions.

    A converting copy does work itself, and an overload for a number only wraps that in a tensor.
    """
    numbers = {each.inputs and each.inputs.types.count(b'"Scalar"') for each in (inner, outer)}
    return inner.name != "aten::copy_" and len(numbers) == 1


def _by_start(host: "array[int]") -> "array[int]":
    keys = [(start << 64) - end for start, end in zip(host[0::6], host[1::6], strict=True)]
    return array("I", sorted(range(len(keys)), key=keys.__getitem__))


class _Updates:
    """Marks the work without gradients between a backward pass and the end of an optimizer's step.

    With a closure, the passes lie within that step.
    """

    def __init__(self, marks: bytearray) -> None:
        self._marks = marks
        self._pending: dict[int, list[int]] = {}  # by thread
        self._follows_backward = False
        self._open = 0

    def note_model(self, is_backward: bool) -> None:
        self._pending.clear()
        self._follows_backward = is_backward

    def note(self, thread: int, number: int, role: Role) -> None:
        self._open += role is Role.UPDATE
        if role is Role.ZEROING:
            self._marks[number] |= UPDATES
        elif role in (Role.STEP, Role.LOADING) and not self._open:
            self._pending.pop(thread, None)
            self._follows_backward = False
        elif self._open or self._follows_backward:
            self._pending.setdefault(thread, []).append(number)

    def end(self, thread: int) -> None:
        self._open = max(0, self._open - 1)
        self._follows_backward = False
        for number in self._pending.pop(thread, ()):
            self._marks[number] |= UPDATES
