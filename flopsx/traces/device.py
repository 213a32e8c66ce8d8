"""Charges each kernel, copy and fill to the op that launched it, and finds the busy time."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.hardware.kernels import kernel_family
from flopsx.result.environment import BACKLOG
from flopsx.traces import intervals
from flopsx.traces.accounts import Account
from flopsx.traces.host.sweep import Host, Launch
from flopsx.traces.reading.events import Events, Kernel
from flopsx.traces.reading.labels import Label, Role
from flopsx.traces.reading.messages import CollectiveInfo, kind_of

_LONGEST_LAUNCH = 10**6  # nanoseconds from a launch to its start on an idle device
_BACKLOG = Label(Role.OP, f"kernel::{BACKLOG}")


@dataclass
class Device:
    """`step_ends` has the end of the last computation that each step launched.

    The backlog is the work that was launched before the trace began.
    """

    kernels: int = 0
    kernel_time: int = 0
    copies: int = 0
    copy_time: int = 0
    backlog_end: int | None = None
    backlog_busy: int = 0
    step_ends: dict[int, int] = field(default_factory=dict)


class _Kind(NamedTuple):
    kernel: Kernel
    label: Label
    is_collective: bool  # it is a process group's kernel
    communicates: bool


def charge(events: Events, host: Host, start: int, finish: int) -> Device:
    """The trace lasts from `start` to `finish`."""
    device, ledger, work = Device(), host.ledger, events.work
    labels: dict[str, Label] = {}
    kinds = [_kind_of(kernel, labels) for kernel in events.kernels]
    outside = ledger.account(None, "forward", ())
    unknown = Launch(start, start, outside, None, None, None)
    # Correlation ids rise with each call of the runtime.
    earliest = min(host.launches, default=-1)
    step_starts = [begin for begin, _ in host.steps]
    first: tuple[int, int] | None = None  # the start and the launch of the earliest work
    by_device = [array("q") for _ in events.devices]
    for at in range(0, len(work), 5):
        begin, end, index, number, correlation = work[at : at + 5]
        kernel, label, is_collective, communicates = kinds[number]
        launch = host.launches.get(correlation, unknown) if correlation >= 0 else unknown
        launched, returned, account, row, call, idle_account = launch
        duration, is_backlog = end - begin, 0 <= correlation < earliest
        if kernel.is_copy_or_fill:
            device.copies, device.copy_time = device.copies + 1, device.copy_time + duration
        else:
            device.kernels, device.kernel_time = device.kernels + 1, device.kernel_time + duration
        if call and (kernel.is_copy_or_fill or label.name.startswith("kernel::at::")):
            call = None  # a collective's own copies, such as those that flatten a list
        if is_backlog:
            device.backlog_end = max(end, device.backlog_end or start)
            call = ledger.call(outside, CollectiveInfo(BACKLOG)) if is_collective else None
        elif is_collective or call:
            # A graph replays a collective without any call on the host.
            call = call or ledger.call(account, CollectiveInfo())
            call.message = call.message.joined(kernel.message).joined(
                CollectiveInfo(kind_of(kernel.symbol))
            )
        if row is None:
            row = ledger.row(account, _BACKLOG if is_backlog else label, True)
            row.calls += 1
        if duration > row.longest:
            row.longest, row.main_kernel = duration, kernel.symbol
        if launch is not unknown and (first is None or begin < first[0]):
            first = begin, returned
        step = bisect_right(step_starts, launched) - 1
        for totals in (row, call) if call else (row,):
            totals.kernel = (totals.kernel or 0) + duration
            totals.first_kernel += duration if step == 0 and not is_backlog else 0
        communicates = communicates or call is not None
        if launch is not unknown and not communicates:
            device.step_ends[step] = max(end, device.step_ends.get(step, end))
        times = begin - start, end - start, returned - start
        owners = (
            row.number,
            call.number if call else -1,
            idle_account.number if idle_account else -1,
        )
        by_device[index].extend((*times, communicates, *owners))
    unseen = 0
    if first and device.backlog_end is None and first[0] - first[1] > _LONGEST_LAUNCH:
        # The device was held up by earlier work, which was not recorded or was cut away.
        device.backlog_end, unseen = first[0], first[0] - start
    for each in by_device:
        each.extend((0, unseen, 0, False, -1, -1, -1))
        # After its last work, a device waits for the host too.
        each.extend((*[finish - start] * 3, False, -1, -1, outside.number))
    _sweep(host, by_device)
    if backlog := outside.rows.get((_BACKLOG, True)):
        device.backlog_busy = backlog.busy or 0
    return device


def _sweep(host: Host, by_device: "list[array[int]]") -> None:
    totals = host.ledger.totals
    busy, idle = (array("q", bytes(8 * len(totals))) for _ in range(2))
    for work in by_device:
        intervals.sweep(work, busy, idle)
    for each in totals:
        if type(each) is Account:
            each.idle = idle[each.number]
        elif each.kernel is not None:
            each.busy = busy[each.number]


def _kind_of(kernel: Kernel, labels: dict[str, Label]) -> _Kind:
    name, is_collective = intervals.short_name(kernel.symbol)
    label = labels.setdefault(name, Label(Role.OP, f"kernel::{name or 'unnamed'}"))
    return _Kind(kernel, label, is_collective, kernel_family(name) == "communication")
