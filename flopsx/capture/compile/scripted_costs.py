"""Says when TorchScript code has run whose regions declare a cost, which is then not counted."""

import contextlib
import sys
import weakref
from typing import Any

import torch

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, Patches, followed_by
from flopsx.result.caveat import HIDDEN_WORK, Kind

_UNCOUNTED = Kind(
    HIDDEN_WORK, "The cost that a region declares in the TorchScript code of {subject} is missing."
)
_STATE = "torch.jit._state"
_AMOUNTS = ("_macs", "_flops", "_moved")  # the attributes of a region


class ScriptedCosts(Probe):
    """Searches scripted modules for each result, and scripted functions at their first call.

    Calls of functions are wrapped only in a process that has scripted a region.
    """

    def __init__(self, context: Context) -> None:
        scripting = Patch(_STATE, "", "_add_script_class", followed_by(self._on_class))
        super().__init__(context, [scripting] if hasattr(torch.jit, "script") else [])
        call = followed_by(self._on_call)
        self._calls = Patches([Patch("torch._C", "ScriptFunction", "__call__", call)])
        self._functions: set[str] = set()
        self._modules: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(self) -> None:
        super().start()
        for scripted in list(getattr(sys.modules.get(_STATE), "_script_classes", ())):
            self._on_class(scripted)

    def stop(self) -> None:
        super().stop()
        self._calls.undo()

    def contribute(self, draft: Draft) -> None:
        for site in list(self.context.sites.modules.values()):
            if "Script" in site.type and not (site.owner and "Script" in site.owner.type):
                module = site.module()
                if isinstance(module, torch.jit.ScriptModule) and module not in self._modules:
                    self._modules.add(module)
                    self._search(module, getattr(module, "original_name", site.type))

    def _on_class(self, scripted: type, *_: object) -> None:
        if scripted.__module__.startswith("flopsx."):
            self._calls.apply()

    def _on_call(self, function: Any, /, *_: object, **__: object) -> None:
        if self.context.is_observing and function.qualified_name not in self._functions:
            self._functions.add(function.qualified_name)
            self._search(function, function.name)

    def _search(self, scripted: Any, name: str) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # a module may have no forward
            graph = scripted.inlined_graph
            for node in graph.findAllNodes("prim::SetAttr"):
                holder, value = node.inputs()
                is_amount = "flopsx." in str(holder.type()) and node.s("name") in _AMOUNTS
                if is_amount and value.toIValue() != 0:
                    self.problems.add(_UNCOUNTED(name))
