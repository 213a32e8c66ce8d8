"""Makes regions of the ranges that a program opens with `record_function`."""

import sys
from types import FrameType

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.tasks import notice_loop
from flopsx.result.caveat import Kind

_RECORD_FUNCTION = "torch.autograd.profiler"
_ON_THE_WAY = (_RECORD_FUNCTION, "torch._ops", "contextlib")

_SHARED = Kind(
    "numbered ranges",
    "More than 100 record_function names differ only in their numbers, so {count:,} later ranges "
    "share regions that have # in place of the numbers.",
)
_IGNORED = Kind(
    "too many ranges",
    "{count:,} record_function ranges have no region, since the program uses too many names.",
)


class Ranges(Probe):
    def start(self) -> None:
        native.set_range_handler(self._region_of)
        native.follow_ranges(self.context.recording, True)

    def stop(self) -> None:
        native.follow_ranges(self.context.recording, False)
        native.set_range_handler(_no_region)

    def contribute(self, draft: Draft) -> None:
        shared, ignored = native.excess_ranges(self.context.recording)
        draft.add_counted((_SHARED, shared), (_IGNORED, ignored))

    @never_compiled
    def _region_of(self, name: str) -> int:
        """Return a new name's region. torch's own ranges, as of DDP, would crowd a report."""
        notice_loop()
        is_torchs = _is_opened_by_torch(sys._getframe().f_back)
        return 0 if is_torchs else self.context.sites.of_region(name)


@never_compiled
def _no_region(name: str) -> None:
    """Answer a thread that was about to ask for a region when the profile stopped."""


def _is_opened_by_torch(frame: FrameType | None) -> bool:
    is_from_python = False  # and not from TorchScript or a traced graph, which are the program's
    while frame:
        module = frame.f_globals.get("__name__")
        if module == "contextlib" and "func" in frame.f_code.co_freevars:  # as a decorator
            module = getattr(frame.f_locals["func"], "__module__", None)
        if module not in _ON_THE_WAY:
            return is_from_python and str(module).startswith("torch.")
        is_from_python |= module == _RECORD_FUNCTION
        frame = frame.f_back
    return False
