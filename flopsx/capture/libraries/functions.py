"""Counts the functions of kernel libraries that bypass the dispatcher, as if they were ops."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.libraries import flash_attention, transformer_engine
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.probe.patches import Method
from flopsx.options import Options
from flopsx.result.caveat import HIDDEN_WORK, Kind

# For each function of an extension module, what gives its arguments their names.
_LIBRARIES = {
    "flash_attn_2_cuda": flash_attention.FUNCTIONS,
    "transformer_engine_torch": transformer_engine.FUNCTIONS,
}
# Transformer Engine loads its extension without the import system, while this is imported.
_LOADER = "transformer_engine.pytorch"

_LATE = Kind(
    HIDDEN_WORK,
    "{subject} was loaded after the last step began. If its kernels ran, they are not counted.",
)


class LibraryFunctions(Probe):
    """A library is wrapped once the program has imported it, and only in the functions it has."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._awaited: list[str] = []
        self._late: set[str] = set()

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.counts_ops

    def start(self) -> None:
        _watch_imports()
        self._awaited = list(_LIBRARIES)
        _running.add(self)
        self.wrap_imported()

    def on_site(self, site: Site, module: nn.Module) -> None:
        self.wrap_imported()

    def on_step(self, index: int, was_observed: bool) -> None:
        self.wrap_imported()

    def before_stop(self) -> None:
        self._late.update(filter(_functions_in, self._awaited))

    def stop(self) -> None:
        _running.discard(self)
        self._awaited = []
        super().stop()

    def contribute(self, draft: Draft) -> None:
        draft.caveats += map(_LATE, sorted(self._late))

    def wrap_imported(self) -> None:
        for library in self._awaited:
            if library in sys.modules and (names := _functions_in(library)):
                self._awaited = [each for each in self._awaited if each != library]
                for name in names:
                    around = self._counted(f"{library}::{name}", _LIBRARIES[library][name])
                    self.patches.wrap(sys.modules[library], name, around)

    def _counted(self, name: str, operands_of: Callable[..., dict[str, Any]]) -> Method:
        @never_compiled
        def around(function: Method, /, *args: Any, **kwargs: Any) -> Any:
            if not native.would_count_op() or self._is_declared():
                return function(*args, **kwargs)
            try:
                operands = operands_of(*args, **kwargs)
            except Exception:  # a release with other arguments, whose call is listed as uncounted
                operands = {}
            tap = _tap(name, *operands)
            return tap.call(function, args, kwargs, list(operands.values()), _results_of)

        return around

    def _is_declared(self) -> bool:
        """Whether an open region declares the cost of the kernels that bypass the dispatcher."""
        return native.is_in_any_region() and any(
            region.declares_cost and native.is_in_region(number)
            for number, region in list(self.context.sites.regions.items())
        )


def _functions_in(library: str) -> list[str]:
    defined = getattr(sys.modules.get(library), "__dict__", {})
    return [name for name in _LIBRARIES[library] if callable(defined.get(name))]


@functools.cache
def _tap(name: str, *arguments: str) -> native.FunctionTap:
    return native.FunctionTap(name, " ".join(arguments))


def _results_of(result: Any) -> list[Any]:
    try:
        values = result if isinstance(result, list | tuple) else [result]
        return list(map(transformer_engine.operand_of, values))
    except Exception:  # only the bytes depend on the results
        return []


_running: set[LibraryFunctions] = set()


@functools.cache
def _watch_imports() -> None:
    for name in (*_LIBRARIES, _LOADER):
        wrapt.register_post_import_hook(_on_import, name)


@never_compiled
def _on_import(module: ModuleType) -> None:
    for probe in list(_running):
        probe.wrap_imported()
