"""Charges FSDP's work to the module whose parameters it gathers or reduces.

FSDP prefetches during an earlier module, and reduces the root's gradients after the last node.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

_FSDP2 = ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
AFTER_GATHERING, REDUCING = (*_FSDP2, "wait_for_unshard"), (*_FSDP2, "post_backward")
_FSDP1 = ("torch.distributed.fsdp._flat_param", "FlatParamHandle")
_FSDP1_ORDER = ("torch.distributed.fsdp._exec_order_utils", "_ExecOrderData")


class Fsdp(Probe):
    def __init__(self, recording: "Recording") -> None:
        super().__init__(recording)
        # Where each unit, a set of parameters that are gathered together, last ran.
        self._scopes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def patches(self) -> list[Patch]:
        return [
            Patch(*_FSDP2, "pre_forward", self._before_group),
            Patch(*_FSDP2, "unshard", self._on_behalf),
            Patch(*REDUCING, self._on_behalf),
            Patch(*_FSDP1_ORDER, "record_pre_forward", self._before_handle),
            Patch(*_FSDP1, "unshard", self._on_behalf),
        ]

    @passes_through
    def _before_group(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._note(args[0])
        return method(*args, **kwargs)

    @passes_through
    def _before_handle(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._note(args[1] if len(args) > 1 else None)
        return method(*args, **kwargs)

    @passes_through
    def _note(self, unit: object) -> None:
        if torch.compiler.is_dynamo_compiling() or unit is None:
            return
        if (scope := self._recording.current_scope()) is not None:
            self._scopes[unit] = scope

    @passes_through
    def _on_behalf(self, method: Method, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or unit not in self._scopes:
            return method(unit, *args, **kwargs)
        token = self._recording.enter_on_behalf(self._scopes[unit])
        try:
            return method(unit, *args, **kwargs)
        finally:
            native.leave(token)
