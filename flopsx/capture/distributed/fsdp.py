"""Charges FSDP's work to the module whose parameters it gathers or reduces.

FSDP prefetches during an earlier module, and reduces the root's gradients after the last node.
"""

import weakref
from functools import partial
from typing import Any

from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, scoped

_FSDP2 = ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
AFTER_GATHERING, REDUCING = (*_FSDP2, "wait_for_unshard"), (*_FSDP2, "post_backward")
_FSDP1 = ("torch.distributed.fsdp._flat_param", "FlatParamHandle")
_FSDP1_ORDER = ("torch.distributed.fsdp._exec_order_utils", "_ExecOrderData")
_ON_BEHALF = ((*_FSDP2, "unshard"), REDUCING, (*_FSDP1, "unshard"))


class Fsdp(Probe):
    def __init__(self, context: Context) -> None:
        patches = [
            Patch(*_FSDP2, "pre_forward", partial(self._before_forward, 0)),
            Patch(*_FSDP1_ORDER, "record_pre_forward", partial(self._before_forward, 1)),
            *(Patch(*each, scoped(self._enter_owner)) for each in _ON_BEHALF),
        ]
        super().__init__(context, patches)
        # The scope in which each unit last ran. A unit's parameters are gathered together.
        self._scopes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    @only_callees_compiled
    def _before_forward(self, at: int, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`at` is the position of the unit among the arguments."""
        scope = self.context.recording.current_scope()
        if scope is not None and len(args) > at and args[at] is not None:
            self._scopes[args[at]] = scope
        return method(*args, **kwargs)

    def _enter_owner(self, unit: object, /, *_: Any, **__: Any) -> int:
        scope = self._scopes.get(unit)
        return 0 if scope is None else self.context.recording.enter_on_behalf(scope)
