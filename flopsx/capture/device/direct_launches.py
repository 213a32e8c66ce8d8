"""Reports the stream time that events found between ops."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.options import Options
from flopsx.result.caveat import HIDDEN_WORK, Kind
from flopsx.units import describe_seconds, where

# Less than this share of the stream's time can be noise in the events.
_LEAST_SHARE = 0.005
_DIRECT = Kind(
    HIDDEN_WORK,
    "Kernels that bypass the dispatcher ran for {subject}. They are timed but not counted: declare "
    'their cost with flopsx.region(). timing="kernels" lists them by name.',
)
_UNOWNED = Kind(
    "unowned time",
    "{subject} of stream time between ops belongs to no module. The stream was waiting for another "
    'stream, or running kernels that bypass the dispatcher. timing="kernels" tells which.',
)


class DirectLaunches(Probe):
    _has_weights = False

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.counts_ops

    def on_site(self, site: Site, module: nn.Module) -> None:
        """A model on a device may launch a kernel before its first op names that device."""
        first = next((each for each in parameters_of(module).values() if each is not None), None)
        self._has_weights = True
        if first is not None and not (first.is_cpu or first.is_meta):
            expect_accelerator(self.context.recording)

    def start(self) -> None:
        if self.context.model and not self._has_weights:
            expect_accelerator(self.context.recording)

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        direct, unowned = native.seconds_between_ops(self.context.recording)
        return {"direct_seconds": direct, "unowned_seconds": unowned}

    def contribute(self, draft: Draft) -> None:
        direct, unowned = draft.totals["direct_seconds"], draft.totals["unowned_seconds"]
        if not (direct or unowned):
            return
        columns = draft.rows.columns
        times = (*columns["device_seconds"], *columns["device_wait_seconds"])
        least = _LEAST_SHARE * sum(filter(None, times))
        owners: Counter[str | None] = Counter()
        rows = (columns[name] for name in ("place", "is_account", "device_seconds"))
        for place, is_account, seconds in zip(*rows, strict=True):
            if is_account and seconds:
                owners[place.branch.module] += seconds
        # Both are too high: `direct` includes excluded regions, and `owners` graphs timed whole.
        if (direct := min(direct, owners.total())) > least:
            location = where(owners.most_common(1)[0][0])
            draft.caveats.append(_DIRECT(f"{describe_seconds(direct)}, most of all {location}"))
        if unowned > least:
            draft.caveats.append(_UNOWNED(describe_seconds(unowned)))
