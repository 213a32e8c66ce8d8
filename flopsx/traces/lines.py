"""Gives a trace's time outside ops to its Python functions.

torch.profiler records calls, and not lines. So a row has the first line of its function.
"""

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterator

from flopsx.result.parts.lines import Line
from flopsx.traces.accounts import Ledger, Module
from flopsx.traces.reading.events import Events
from flopsx.traces.reading.labels import Role

_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_READ = re.compile(r"<built-in method (item|tolist|numpy|cpu) of (Tensor|Parameter) ")
_READING_OPS = ("aten::is_nonzero", "aten::nonzero", "aten::masked_select", "aten::equal")
_LOADER = "torch/utils/data/"
_ON_HOST = ("torch/optim/", _LOADER)  # their tensors stay on the host
_NO_WORK_OF_A_LINE = (Role.OP, Role.NODE, Role.LAUNCH, Role.COLLECTIVE, Role.COMPILING)

# A function's file, line and name, and whether it is the user's own.
_Function = tuple[str, int, str, bool]
# The innermost function, the user's own, the module, whether in an op, and which of `_ON_HOST`
# it is within.
_Place = tuple[_Function | None, _Function | None, Module | None, bool, str | None]


@functools.lru_cache(maxsize=1 << 16)
def _function_of(name: str) -> _Function | None:
    """torch.profiler cuts the folders of `sys.path` from a file's name."""
    if not (match := _FUNCTION.fullmatch(name)):
        return None
    file = match[1].rpartition("-packages/")[2]
    package = file.partition("/")[0].removesuffix(".py")
    if package in ("torch", "flopsx", *sys.stdlib_module_names) or file.startswith("<"):
        return None
    is_standard = re.search(r"/lib/python3\.\d+/", file)
    is_own = file.startswith("/") or "/" not in file
    return None if is_standard else (file, int(match[2]), match[3], is_own)


def lines_of(events: Events, ledger: Ledger) -> list[tuple[Module | None, Line]]:
    """Only the main thread is looked at. Modules have no names yet."""
    if not events.python:
        return []
    thread = _main_thread(events)
    seconds: Counter[_Place] = Counter()
    reads: Counter[_Place] = Counter()
    stack: list[tuple[int, _Place]] = [(1 << 63, (None, None, None, False, None))]
    for start, length, name, role in _in_order(events, thread):
        while stack[-1][0] <= start:
            stack.pop()
        limit, above = stack[-1]
        inner, own, module, is_in_op, within = above
        if not (is_in_op or within) and (name in _READING_OPS or _READ.match(name)):
            reads[above] += 1
        if role is Role.MODULE:
            module = ledger.module(name, module, True) if ledger.knows(name) else module
        elif role is not None:
            is_in_op = is_in_op or role in _NO_WORK_OF_A_LINE
        elif function := _function_of(name):
            inner, own, is_in_op = function, function if function[3] else own, False
        else:
            is_in_op = is_in_op or "run_backward" in name
            within = next(filter(name.startswith, _ON_HOST), within)
        place, end = (inner, own, module, is_in_op, within), min(limit, start - length)
        seconds[above] -= end - start
        seconds[place] += end - start
        stack.append((end, place))
    found = []
    for place, nanoseconds in seconds.items():
        inner, own, module, is_in_op, within = place
        if inner and not is_in_op:
            line = Line(*inner[:3], None, max(0, nanoseconds) / 1e9, reads[place])
            if own and own != inner:
                line = line._replace(caller_file=own[0], caller_line=own[1])
            found.append((module, line._replace(in_loader=within == _LOADER)))
    return found


def _main_thread(events: Events) -> int:
    """Returns the thread with the most Python calls, of those that ran ops if there are any.

    A logger or a progress bar may make more calls than the model, on a thread of its own.
    """
    calls = Counter(events.python[2::4])
    labelled = set(zip(events.host[2::6], events.host[3::6], strict=True))
    with_ops = {thread for thread, number in labelled if events.labels[number].role is Role.OP}
    return max(calls, key=lambda thread: (thread in with_ops, calls[thread]))


def _in_order(events: Events, thread: int) -> Iterator[tuple[int, int, str, Role | None]]:
    """Yields each event's start, minus its length, name and role. A Python call has no role."""
    python, host, names = events.python, events.host, list(events.python_names)
    # One integer for each event sorts in a fraction of the memory that tuples would take.
    keys = [
        ((numbers[at] << 48) + numbers[at] - numbers[at + 1] << 40) + 2 * at + kind
        for kind, (numbers, width) in enumerate([(python, 4), (host, 6)])
        for at in range(0, len(numbers), width)
        if numbers[at + 2] == thread
    ]
    keys.sort()
    for key in keys:
        at, kind = divmod(key & (1 << 40) - 1, 2)
        start, end, _, number = (host if kind else python)[at : at + 4]
        if kind:
            label = events.labels[number]
            yield start, start - end, label.name, label.role
        else:
            yield start, start - end, names[number], None
