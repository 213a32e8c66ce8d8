"""Times the calls of models that AOTInductor compiled, whose kernels bypass the dispatcher."""

import sys

from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, scoped

_RUNNERS = "torch._C._aoti"
# There is a class for packages, and one for each kind of device that torch was built for.
_METHODS = [
    (name, method)
    for name, runner in getattr(sys.modules.get(_RUNNERS), "__dict__", {}).items()
    for method in ("run", "boxed_run")
    if isinstance(runner, type) and method in vars(runner)
]


class AotModels(Probe):
    def __init__(self, context: Context) -> None:
        around = scoped(self._enter)
        super().__init__(context, [Patch(_RUNNERS, *each, around) for each in _METHODS])

    def _enter(self, *_: object, **__: object) -> int:
        expect_accelerator(self.context.recording)
        return native.enter_opaque("inductor::aot_model", None)
