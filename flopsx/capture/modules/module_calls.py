"""Hooks the extension into every module call, and tells it which site a module has."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.compile.graph.callers import is_compilers_own
from flopsx.capture.formulas import tap_new_ops
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.probe.holders import running_holder
from flopsx.result.caveat import HIDDEN_WORK, Kind

# Gets the site of a module that is called from outside any module, and the call's arguments.
Watcher = Callable[[Site, tuple[Any, ...], dict[str, Any]], None]

# A shared module has a node under each parent that calls it, and each has its own output.
_SHARED_OUTPUTS = 255

_UNSEEN = Kind(
    "moved interface", "Module calls cannot be seen, so all work is counted outside any module."
)
_UNPLACED = Kind("unplaced module", "Calls of this module count as their caller's: {subject}")
_HIDDEN_OPS = Kind(
    HIDDEN_WORK,
    "TorchScript runs {subject} past the dispatcher, so that work is missing from the counts.",
)
_UNROUTED = Kind(
    "unrouted experts",
    "The active parameters are not known: {subject} does not say which experts it has or how many "
    "of them a token uses, so all count as active.",
)
_REMOVED = Kind(
    "removed modules",
    "Modules that were taken out of their model, such as {subject}, keep their costs, but their "
    "parameters are not counted: {count:,}.",
)
_FROZEN = Kind(
    "frozen weights",
    "A frozen TorchScript module holds its weights as constants, which are not counted as "
    "parameters.",
)


class ModuleCalls(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = context.sites
        self._watchers: list[Watcher] = []

    def start(self) -> None:
        # The first is private, but unlike the second it also sees `super().__call__(x)`.
        for name in ("_call_impl", "__call__"):
            function = vars(nn.Module).get(name)
            if isinstance(function, FunctionType):
                native.hook_module_calls(function, self, self._sites.output_shapes)
                return
        self.problems.warn_once(_UNSEEN("torch.nn.Module._call_impl"))

    def stop(self) -> None:
        native.unhook_module_calls()
        self._watchers = []

    def contribute(self, draft: Draft) -> None:
        sites = self._sites
        if sites.has_frozen:
            draft.caveats.append(_FROZEN())
        if hidden := sorted(sites.hidden_ops):
            draft.caveats.append(_HIDDEN_OPS(", ".join(hidden), len(hidden)))
        if removed := draft.tree.removed_with_weights():
            draft.caveats.append(_REMOVED(removed[0].name, len(removed)))
        unrouted = {site.type for site in sites.modules.values() if site.is_unrouted}
        draft.caveats += map(_UNROUTED, sorted(unrouted))

    @property
    def is_watched(self) -> bool:
        return bool(self._watchers)

    def watch(self, watcher: Watcher) -> None:
        """Call the watcher for each outermost module call, until `unwatch()` or the stop."""
        self._watchers = [*self._watchers, watcher]
        native.watch_outermost_calls(True)

    def unwatch(self, watcher: Watcher) -> None:
        if watcher in self._watchers:
            self._watchers = [each for each in self._watchers if each != watcher]
            native.watch_outermost_calls(bool(self._watchers))

    # The extension calls these in the middle of the user's module calls.

    @never_compiled
    def site_of(self, module: nn.Module, caller: int) -> tuple[int, bool, int]:
        try:
            if is_compilers_own(module):
                return 0, False, 0
            is_new_model = not caller and not self._sites.known(module)
            if is_new_model and any(True for _ in module.parameters()):
                self._sites.of_module(
                    module if (holder := running_holder(module)) is None else holder
                )
            site = self._sites.of_module(module, caller)
        except Exception as error:
            self.problems.warn_once(_UNPLACED(f"{type(module).__name__}, for {error!r}"))
            return 0, False, 0
        outputs = _SHARED_OUTPUTS if site.is_shared else 1
        return site.id, isinstance(module, torch.jit.ScriptModule), outputs

    @never_compiled
    def has_one_place(self, site: int) -> bool:
        return self._sites.modules[site].has_one_place()

    @never_compiled
    def on_new_ops(self) -> None:
        tap_new_ops()

    @never_compiled
    def on_outermost(self, site: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for watcher in self._watchers:
            watcher(self._sites.modules[site], args, kwargs)
