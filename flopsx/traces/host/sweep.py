"""Goes through the host's events in order, and charges each to a module, a phase and an op."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from flopsx.traces.accounts import Account, Call, Ledger, Regions, Row
from flopsx.traces.counts.counting import Counting, Treatment
from flopsx.traces.host import nesting
from flopsx.traces.host.calls import Calls, charge_waits
from flopsx.traces.host.forward_log import ForwardLog
from flopsx.traces.host.frames import Frame, Thread, pass_time
from flopsx.traces.reading.events import Events
from flopsx.traces.reading.labels import ENGINE_PREFIX, Label, Role

# Ranges whose names differ only in their numbers share a region beyond this many.
_MOST_ALIKE, _MOST_REGIONS = 100, 2000
_MOST_NESTED_REGIONS = 32


class Launch(NamedTuple):
    """Who started some work on the device, and whose code had kept the host longest before."""

    start: int
    end: int
    account: Account
    row: Row | None
    call: Call | None
    idle_account: Account | None


@dataclass
class Host:
    """`steps`, `loading` and `compiling` have the start and end of each such range."""

    ledger: Ledger = field(default_factory=Ledger)
    launches: dict[int, Launch] = field(default_factory=dict)
    steps: list[tuple[int, int]] = field(default_factory=list)
    loading: list[tuple[int, int]] = field(default_factory=list)
    compiling: list[tuple[int, int]] = field(default_factory=list)
    last_work: int | None = None  # when the last op, launch or module call started
    unlinked_nodes: int = 0
    has_autograd_threads: bool = False


class Sweep:
    def __init__(self, events: Events, counting: Counting) -> None:
        self.host = Host()
        self._events, self._counting, self._ledger = events, counting, self.host.ledger
        self._log = ForwardLog(events.thread_count, events.flows)
        self._outside = Frame(1 << 63, self._ledger.account(None, "forward", ()))
        self._threads = [Thread([self._outside]) for _ in range(events.thread_count)]
        self._caller: Thread | None = None  # the latest thread to run a forward op
        self._step_thread: Thread | None = None
        self._calls = Calls(self._ledger)
        self._regions: dict[str, str | None] = {}
        self._alike: Counter[str] = Counter()

    def run(self, nested: nesting.Nesting, advance: Callable[[float], None]) -> Host:
        """This loop meets every event, so ops and launches are handled within it."""
        (order, depths, marks), host, ledger = nested, self.host, self._ledger
        numbers, labels, threads = self._events.host, self._events.labels, self._threads
        has_device = bool(self._events.work)
        needs_flows = bool(self._events.flows) and not self._events.has_sequence_numbers
        treatments, new, op_role = self._counting.treatments, tuple.__new__, Role.OP
        for position, number in enumerate(order):
            if not position & 0xFFFF:
                advance(position / len(order))
            start, end, index, label_number, sequence, second = numbers[6 * number : 6 * number + 6]
            thread, label, depth = threads[index], labels[label_number], depths[number]
            stack = thread.stack
            if thread.transfers:
                charge_waits(thread, start)
            if has_device:
                pass_time(thread, depth, start)
            thread.time = start
            del stack[depth:]
            top = stack[-1]
            _, account, is_timed, owner, is_closed, checkpoint, is_in_node = top
            if not label_number:
                host.last_work = start
                slowest, thread.longest = thread.slowest or top, 0
                is_compiling = slowest.is_closed and slowest.owner is None
                row, call = (None, owner) if type(owner) is Call else (owner, None)
                idle_account = None if is_compiling else slowest.account
                launch = new(Launch, (start, end, account, row, call, idle_account))
                host.launches[sequence] = launch
                continue
            if is_closed and label.role is not Role.MESSAGE:
                stack.append(new(Frame, (end, *top[1:])))
                continue

            mark = marks[number]
            if mark & nesting.RECOMPUTES and account.phase != "recompute":
                place = checkpoint or account
                account = ledger.account(place.module, "recompute", account.regions)
            elif mark & nesting.UPDATES:
                account = ledger.account(None, "optimizer", account.regions)
            elif thread.is_autograd_worker and depth == 1:
                account = ledger.account(None, "backward", ())
            if label.role is op_role:
                host.last_work = start
                treatment = Treatment.INNER if mark & nesting.REDISPATCHED else treatments[label]
                if mark & nesting.MAY_HAVE_STOPPED and self._would_show_work(label):
                    treatment = Treatment.INNER
                if treatment is not Treatment.INNER or mark & nesting.LAUNCHES:
                    owner = ledger.row(account, label, mark & nesting.ON_DEVICE)
                    owner.calls += 1
                    is_closed = treatment is Treatment.COUNTED
                frame = new(Frame, (end, account, True, owner, is_closed, checkpoint, is_in_node))
            else:
                inherited = new(Frame, (end, account, *top[2:]))
                frame = self._enter(inherited, label, index, start, sequence, second)
            if (sequence >= 0 and not second) or (needs_flows and label.role is op_role):
                self._log.note(index, sequence, start, frame[1], frame[5])
                if not is_in_node:
                    self._caller, thread.is_autograd_worker = thread, False
            if frame[2] and (frame[1] is not top[1] or not is_timed):
                frame[1].host += end - start
                top[1].host -= (end - start) * is_timed
            if frame[3] is not top[3]:
                if frame[3]:
                    frame[3].host += end - start
                if top[3]:
                    top[3].host -= end - start
            stack.append(frame)
        for thread in threads:
            if thread.stack[1:]:
                charge_waits(thread, thread.stack[1].end)
        return host

    def _would_show_work(self, label: Label) -> bool:
        """Whether an op that ran would have launched a kernel, or have called another op."""
        family = self._counting.family_of(label)
        return bool(self._events.work) or family in ("product", "convolution")

    def _enter(
        self, frame: Frame, label: Label, index: int, start: int, sequence: int, forward_id: int
    ) -> Frame:
        """Returns the frame of an event that is no op. `frame` is as its parent would have it."""
        role, account, ledger = label.role, frame.account, self._ledger
        thread = self._threads[index]
        if role is Role.MODULE:
            self.host.last_work = start
            module = ledger.module(label.name, account.module, frame.is_in_node)
            phase = "forward" if account.phase == "optimizer" else account.phase
            account = ledger.account(module, phase, account.regions)
            account.calls += 1
            return Frame(frame.end, account, True, None, False, frame.checkpoint, frame.is_in_node)
        if role is Role.NODE or role is Role.ACCUMULATION:
            return self._enter_backward(frame, label, index, start, sequence, forward_id)
        if role is Role.REGION and (name := self._region_named(label.name)):
            regions = _joined(account.regions, (name,))
            account = ledger.account(account.module, account.phase, regions)
            account.region_calls += 1
            return frame._replace(account=account, is_timed=True)
        if role is Role.COLLECTIVE or role is Role.MESSAGE:
            return self._calls.enter(frame, label, thread, start)
        if role is Role.CHECKPOINT:
            return frame._replace(checkpoint=account)
        if role is Role.UPDATE or role is Role.ZEROING:
            return frame._replace(is_timed=True)
        if role is Role.COMPILING:
            # The ops within it ran on fake tensors, and its time is no module's.
            self.host.compiling.append((start, frame.end))
            account.host -= (frame.end - start) * frame.is_timed
            return Frame(frame.end, self._outside.account, is_closed=True)
        if role is Role.STEP and (self._step_thread or thread) is thread:
            self._step_thread = thread
            if len(self.host.steps) == 1:
                ledger.end_first_step()
            self.host.steps.append((start, frame.end))
        elif role is Role.LOADING and (self._step_thread or thread) is thread:
            loading = self.host.loading
            if not loading or loading[-1][1] <= start:  # one loader may wrap another
                loading.append((start, frame.end))
        return frame

    def _enter_backward(
        self, frame: Frame, label: Label, index: int, start: int, sequence: int, forward_id: int
    ) -> Frame:
        thread = self._threads[index]
        if thread.is_autograd_worker is None:
            thread.is_autograd_worker = len(thread.stack) == 1 and self._caller is not None
            self.host.has_autograd_threads |= thread.is_autograd_worker
        wrapped, thread.wrapped = thread.wrapped, label.name.partition(ENGINE_PREFIX)[2]
        if label.name == wrapped and frame.is_in_node:
            return frame  # the node itself, within the engine's event for it
        regions = frame.account.regions
        if len(thread.stack) == 1 and self._caller and self._caller is not thread:
            # The caller of backward() waits meanwhile, and that wait is not its own time.
            waiting = next(each for each in reversed(self._caller.stack) if each.end >= frame.end)
            waiting.account.host -= (frame.end - start) * waiting.is_timed
            regions = waiting.account.regions
        if label.role is Role.NODE:
            found = self._log.find(index, start, frame.end, sequence, forward_id)
            self.host.unlinked_nodes += found is None and sequence >= 0
        else:
            # The engine accumulates a gradient right after the node that computed it.
            last = thread.last_node if "AccumulateGrad" in label.name else None
            found = (last.account, None) if last else None
        place, checkpoint = found or (self._outside.account, None)
        account = self._ledger.account(place.module, "backward", _joined(regions, place.regions))
        thread.last_node = Frame(frame.end, account, True, None, False, checkpoint, True)
        return thread.last_node

    def _region_named(self, name: str) -> str | None:
        if name not in self._regions:
            pattern = re.sub(r"\d+", "#", name)
            self._alike[pattern] += 1
            shown = name if self._alike[pattern] <= _MOST_ALIKE else pattern
            self._regions[name] = shown if len(self._alike) <= _MOST_REGIONS else None
        return self._regions[name]


def _joined(outer: Regions, inner: Regions) -> Regions:
    if not outer or not inner:
        return outer or inner
    return (*(each for each in outer if each not in inner), *inner)[-_MOST_NESTED_REGIONS:]
