"""Tracks allocations while a session runs, and adds memory to the profile."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.distributed.fsdp import AFTER_GATHERING, REDUCING
from flopsx.capture.memory.by_module import MemoryByBranch, MemoryReading
from flopsx.capture.memory.holdings import Holdings, ScanBackoff
from flopsx.capture.memory.ledger import EXCLUDED_PEAK, FAILED_ALLOCATION, STEP_PEAK, summary_of
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, followed_by
from flopsx.options import Options
from flopsx.result.caveat import Kind

_UNREAD = Kind(
    "unread memory",
    "Some parameters, gradients or optimizer state may count as other memory, after {subject}.",
)
_UNHOOKED = Kind(
    "unhooked allocator",
    "flopsx could not hook into an allocator of this build of torch, so memory may be missing.",
)


class Allocations(Probe):
    def __init__(self, context: Context) -> None:
        # A step hook would not do, since a profile may stop while torch iterates over its hooks.
        step = (Optimizer.__module__, "Optimizer", "_optimizer_step_code")
        patches = [
            Patch(*step, followed_by(self._on_optimizer_step)),
            Patch("torch._utils", "", "_rebuild_tensor", self._rebuild),
            Patch(*AFTER_GATHERING, followed_by(lambda group: self._on_group(group, True))),
            Patch(*REDUCING, followed_by(lambda group, *_, **__: self._on_group(group, False))),
        ]
        super().__init__(context, patches)
        self._sites = context.sites
        self._follower = native.memory.Follower()
        self._holdings = Holdings(self._follower)
        self._backoff = ScanBackoff(self._follower)
        self._is_running = self._is_observing = self._was_observed = self._failed = False
        self._failed_in: Site | None = None
        self._failed_in_optimizer = False
        # How many sites the ledger knows by their modules' addresses.
        self._registered_site_count = 0

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def start(self) -> None:
        self._is_running = True
        self._follower.start()
        super().start()
        self.context.probe(ModuleCalls).watch(self._on_model_call)
        self._read_or_warn(self._read_everything)

    def on_site(self, site: Site, module: nn.Module) -> None:
        if self._is_running:
            self._read_or_warn(lambda: self._holdings.read([site]))

    def on_observing(self) -> None:
        """Allocations are tracked all the time, but only observed ones can make a peak."""
        is_observing, is_excluded = self.context.is_observing, self.context.excluded.open
        if is_observing and not self._is_observing:
            self._read_or_warn(self._check_modules)
        self._is_observing = is_observing
        self._was_observed |= is_observing
        self._follower.count_for(
            (EXCLUDED_PEAK if is_excluded else STEP_PEAK) if is_observing else None
        )

    def on_step(self, index: int, was_observed: bool) -> None:
        if was_observed:
            self._read_or_warn(self._check_modules)
            self._follower.end_step(index)

    def before_stop(self) -> None:
        # An out-of-memory error that is being handled names its module and its optimizer.
        self._read_or_warn(partial(self._read_final_state, sys.exc_info()[1]))

    def stop(self) -> None:
        if self._is_running:
            super().stop()
            self._follower.stop()
            self._is_running = self._is_observing = False

    def contribute(self, draft: Draft) -> None:
        if draft.is_window:
            return  # a peak is not a sum, so a window has none
        if self._is_running:
            self.before_stop()
        excluded = self.context.excluded
        reading = MemoryReading(
            summary_of(self._follower),
            self._holdings.holders,
            self._was_observed,
            self._failed,
            self._failed_in,
            self._failed_in_optimizer,
            excluded_periods_are_steps=not excluded.open and not excluded.seconds,
        )
        found = MemoryByBranch(
            reading, draft.places, self._sites.modules, draft.tree, draft.environment.device_type
        )
        draft.fields["memory"] = found.memory
        draft.node_columns["memory"] = list(map(found.of_branch, draft.tree.branches))
        draft.caveats += found.caveats
        if native.memory.overrides_failed():
            draft.caveats.append(_UNHOOKED())

    def peak_bytes(self) -> int:
        """Return the peak so far, on an accelerator if any has allocated memory."""
        devices = summary_of(self._follower).devices
        peaks = [(each.name != "cpu", each.snapshots[STEP_PEAK].bytes) for each in devices]
        return max((each for each in peaks if each[1]), default=(False, 0))[1]

    def hold(self, module: nn.Module, kind: str, tensor: torch.Tensor, is_gathered: bool) -> None:
        """Count a plan's stand-in for a framework's buffer as the module's memory of this kind."""
        if site := self._sites.known(module):
            self._read_or_warn(lambda: self._holdings.hold(site, kind, tensor, is_gathered))

    def _read_final_state(self, error: BaseException | None) -> None:
        self._read_everything()
        if error is not None and is_out_of_memory(error):
            frames = traceback.walk_tb(error.__traceback__)
            callers: list[Any] = [frame.f_locals.get("self") for frame, _ in frames]
            self._failed = True
            self._failed_in = [None, *filter(None, map(self._sites.known, callers))][-1]
            optimizers = [each for each in callers if issubclass(type(each), Optimizer)]
            self._failed_in_optimizer = bool(optimizers) and self._failed_in is None
            for optimizer in optimizers:
                self._holdings.read_optimizer(optimizer)
        summary = summary_of(self._follower)
        has_trained = bool(summary.samples[0].kept)
        if has_trained or any(
            device.snapshots[FAILED_ALLOCATION].time for device in summary.devices
        ):
            self._holdings.search_for_optimizers()

    def _read_modules(self) -> None:
        self._holdings.read_all(list(self._sites.modules.values()))

    def _check_modules(self) -> None:
        self._backoff.run(self._read_modules, len(self._sites.modules))

    def _read_everything(self) -> None:
        self._read_modules()
        self._holdings.read_optimizers()

    def _on_model_call(self, site: Site, *inputs: Any) -> None:
        def read() -> None:
            self._holdings.note_inputs(inputs)
            sites = self._sites.modules
            if not self.context.is_observing and self._registered_site_count != len(sites):
                self._follower.name_modules([(each.address, each.id) for each in sites.values()])
                self._registered_site_count = len(sites)

        self._read_or_warn(read)

    @only_callees_compiled
    def _rebuild(self, rebuild: Method, /, *args: Any, **kwargs: Any) -> Any:
        """A batch from a loader's worker arrives in shared memory, which no allocator reports."""
        tensor = rebuild(*args, **kwargs)
        self._read_or_warn(lambda: self._follower.note_use([tensor] * tensor.is_shared(), True))
        return tensor

    def _on_optimizer_step(self, optimizer: Optimizer) -> None:
        self._read_or_warn(lambda: self._holdings.note_step_of(optimizer))

    def _on_group(self, group: Any, is_gathered: bool) -> None:
        """FSDP2 has gathered a group's parameters, or reduced its gradients."""

        def read() -> None:
            modules = (each for module in group.modules for each in module.modules())
            self._holdings.read(filter(None, map(self._sites.known, modules)), is_gathered)

        self._read_or_warn(read)

    @never_compiled
    def _read_or_warn(self, read: Callable[[], None]) -> None:
        """Turn an error into a caveat, since it would end the user's job from inside their call."""
        try:
            self._sites.locked(read)
        except Exception as error:
            self.problems.warn_once(_UNREAD(repr(error)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
