"""The probe that follows allocations for as long as a session runs."""

import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from flopsx.capture.compile.uncompiled import never_compiled, passes_through
from flopsx.capture.distributed.fsdp import AFTER_GATHERING, REDUCING
from flopsx.capture.memory import slot
from flopsx.capture.memory.holdings import Holder, Holdings, ScanBackoff
from flopsx.capture.memory.ledger import EXCLUDED, REFUSAL, STEPS, Summary, interface, summary_of
from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.warning import Problems
from flopsx.result.caveat import Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_UNREAD = Kind(
    "unread memory",
    "Some parameters, gradients or optimizer state may count as other memory, after {subject}.",
)


class MemoryReading(NamedTuple):
    """If an out-of-memory error was seen, `failed` is set, and `asker` is the module it came from.

    `excluded_counts` if what was set aside has turned out to be part of the steps.
    """

    summary: Summary
    holders: list[Holder]
    was_observed: bool
    failed: bool
    asker: Site | None
    excluded_counts: bool


class Allocations(Probe):
    def __init__(self, recording: "Recording", sites: Sites) -> None:
        super().__init__(recording)
        self._sites = sites
        self._follower = interface.Follower()
        self._holdings = Holdings(self._follower)
        self._backoff = ScanBackoff(self._follower)
        self._problems = Problems()
        self._is_running = self._is_observing = self._was_observed = self._failed = False
        self._asker: Site | None = None
        self._site_of: dict[int, Site] = {}  # by the id() of its module

    def patches(self) -> list[Patch]:
        return [
            # Not a hook, since a profile may stop while torch is going through those.
            Patch(Optimizer.__module__, "Optimizer", "_optimizer_step_code", self._stepped),
            Patch(*AFTER_GATHERING, self._gathered),
            Patch(*REDUCING, self._reduced),
        ]

    def start(self) -> None:
        self._is_running = True
        slot.start_sharing()
        self._follower.start()
        super().start()
        self._carefully(self._read_everything)

    def stop(self) -> None:
        if self._is_running:
            super().stop()
            self._follower.stop()
            slot.stop_sharing()
            self._is_running = self._is_observing = False

    def caveats(self) -> Iterator[Caveat]:
        yield from super().caveats()
        yield from self._problems

    def count(self, is_observing: bool, is_excluded: bool) -> None:
        """Blocks are followed all along, but only what is observed makes a peak."""
        if is_observing and not self._is_observing:
            self._carefully(self._check_modules)
        self._is_observing = is_observing
        self._was_observed |= is_observing
        self._follower.count_for((EXCLUDED if is_excluded else STEPS) if is_observing else None)

    def meet(self, site: Site) -> None:
        if self._is_running:
            self._carefully(lambda: self._holdings.read([site]))

    def end_step(self, index: int) -> None:
        self._carefully(self._check_modules)
        self._follower.end_step(index)

    def catch_up(self, error: BaseException | None) -> None:
        """Before a stop or a result. `error` is the one that is being handled."""
        self._carefully(lambda: self._catch_up(error))

    def followed(self, excluded_counts: bool) -> MemoryReading:
        summary, holders = summary_of(self._follower), self._holdings.holders
        return MemoryReading(
            summary, holders, self._was_observed, self._failed, self._asker, excluded_counts
        )

    def _catch_up(self, error: BaseException | None) -> None:
        self._read_everything()
        self._follower.drop_unheld()
        if error is not None and is_out_of_memory(error):
            frames = traceback.walk_tb(error.__traceback__)
            callers = (self._find(frame.f_locals.get("self")) for frame, _ in frames)
            self._failed, self._asker = True, [None, *filter(None, callers)][-1]
        summary = summary_of(self._follower)
        has_trained = bool(summary.samples[0].kept)
        if has_trained or any(device.marks[REFUSAL].time for device in summary.devices):
            self._holdings.search_for_optimizers()

    def _read_modules(self) -> None:
        self._holdings.read_all(list(self._sites.modules.values()))

    def _check_modules(self) -> None:
        self._backoff.run(self._read_modules, len(self._sites.modules))

    def _read_everything(self) -> None:
        self._read_modules()
        self._holdings.read_optimizers()

    def _find(self, module: object) -> Site | None:
        if not issubclass(type(module), nn.Module):
            return None
        if len(self._site_of) != len(self._sites.modules):
            self._site_of = {id(site.module()): site for site in self._sites.modules.values()}
        site = self._site_of.get(id(module))
        return site if site and site.module() is module else None

    def _read_group(self, group: Any, is_gathered: bool) -> None:
        modules = (each for module in group.modules for each in module.modules())
        self._holdings.read(filter(None, map(self._find, modules)), is_gathered)

    @passes_through
    def _stepped(self, method: Method, optimizer: Optimizer, /) -> None:
        method(optimizer)
        if not torch.compiler.is_dynamo_compiling():
            self._carefully(lambda: self._holdings.note_step_of(optimizer))

    @passes_through
    def _gathered(self, method: Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._after_group(method(group, *args, **kwargs), group, is_gathered=True)

    @passes_through
    def _reduced(self, method: Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._after_group(method(group, *args, **kwargs), group, is_gathered=False)

    @passes_through
    def _after_group(self, result: Any, group: Any, is_gathered: bool) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._carefully(lambda: self._read_group(group, is_gathered))
        return result

    @never_compiled
    def _carefully(self, read: Callable[[], None]) -> None:
        """This runs inside the user's calls, where an error of ours would end their job."""
        try:
            self._sites.locked(read)
        except Exception as error:
            self._problems.warn_once(_UNREAD(repr(error)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
