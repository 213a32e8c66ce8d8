"""Has the extension see every module call, and answers its questions about them."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from flopsx.capture.compile.graph.callers import is_compilers_own
from flopsx.capture.compile.uncompiled import never_compiled
from flopsx.capture.formulas import tap_new_ops
from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.warning import Problems
from flopsx.result.caveat import Caveat, Kind

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

# Gets the site of a module that is called from outside any module, and the call's arguments.
Watcher = Callable[[Site, tuple[Any, ...], dict[str, Any]], None]

# A shared module has a node under each parent that calls it, and each has its own output.
_SHARED_OUTPUTS = 255

_UNSEEN = Kind(
    "moved interface", "Module calls cannot be seen, so all work is counted outside any module."
)
_UNPLACED = Kind("unplaced module", "Calls of this module count as their caller's: {subject}")


class ModuleCalls(Probe):
    def __init__(self, recording: "Recording", sites: Sites) -> None:
        super().__init__(recording)
        self._sites = sites
        self._watchers: list[Watcher] = []
        self._problems = Problems()

    def start(self) -> None:
        # The first is private, but unlike the second it also sees `super().__call__(x)`.
        for name in ("_call_impl", "__call__"):
            function = vars(nn.Module).get(name)
            if isinstance(function, FunctionType):
                native.hook_module_calls(function, self, self._sites.output_shapes)
                return
        self._problems.warn_once(_UNSEEN("torch.nn.Module._call_impl"))

    def stop(self) -> None:
        native.unhook_module_calls()
        self._watchers = []

    def caveats(self) -> Iterator[Caveat]:
        return iter(self._problems)

    def watch(self, watcher: Watcher) -> None:
        """Until removed or the profile stops, it hears of each call from outside any module."""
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
            site = self._sites.of_module(module, caller)
        except Exception as error:
            self._problems.warn_once(_UNPLACED(f"{type(module).__name__}, for {error!r}"))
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
