"""Keeps flopsx's imports apart from those of the program that it runs.

A program may have a statistics.py or a json.py of its own. So what flopsx has imported is kept
out of `sys.modules`, and is handed over only when the program asks for that very file.
"""

import contextlib
import os
import sys
from _thread import get_ident
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_STANDARD = os.path.dirname(os.__file__)
_DEPENDENCIES = {"hjson", "msgspec", "rich", "typing_extensions", "wrapt"}
# The interpreter itself looks for these in sys.modules.
_ALWAYS_SHARED = {"importlib", "threading", "warnings"}
_NAMES = (sys.stdlib_module_names | _DEPENDENCIES) - _ALWAYS_SHARED


def library_path() -> list[str]:
    """Return `sys.path` with the standard library first, and the current folder last."""
    standard = (_STANDARD, os.path.join(_STANDARD, "lib-dynload"))
    return sorted(sys.path, key=lambda each: (each not in standard, _is_here(each)))


def _is_here(folder: str) -> bool:
    return not folder or (os.path.isdir(folder) and os.path.samefile(folder, "."))


class OwnImports:
    """A finder that goes first in `sys.meta_path`, and adjusts what the other finders find."""

    def __init__(self) -> None:
        self._path = library_path()
        self._hidden: dict[str, dict[str, ModuleType]] = {}  # a package, with its submodules
        self._borrowed: dict[int, list[str]] = {}  # for each thread that does flopsx's work

    def install(self) -> None:
        loaded = list(sys.modules)
        # What Python's start-up has loaded would be there without flopsx too.
        for name in loaded[loaded.index("site") if "site" in loaded else 0 :][1:]:
            self._hide(name)
        sys.meta_path.insert(0, self)

    @contextlib.contextmanager
    def preferred(self) -> Iterator[None]:
        """In this block, the thread's imports find libraries rather than the program's modules."""
        thread = get_ident()
        if thread in self._borrowed:
            yield
            return
        aside: dict[str, ModuleType] = {}
        borrowed = self._borrowed[thread] = []
        try:
            for name in filter(self._is_the_program_s, _NAMES):
                aside |= _take(name)
            yield
        finally:
            del self._borrowed[thread]
            for name in borrowed:
                self._hide(name)
            sys.modules.update(aside)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        borrowed = self._borrowed.get(get_ident())
        if borrowed is not None and name in _NAMES:
            spec = self._found_by_others(name, path, target)
            if spec is not None and spec.has_location:
                spec = PathFinder.find_spec(name, self._path) or spec
                borrowed.append(name)
        elif name in self._hidden:
            spec = self._found_by_others(name, path, target)
        else:
            return None
        if spec and name in self._hidden and spec.origin == _file_of(self._hidden[name][name]):
            spec.loader = _HandOver(spec.loader, name, self._hidden)  # type: ignore[assignment]
        return spec

    def _found_by_others(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        finders: list[Any] = list(sys.meta_path)
        later = finders[finders.index(self) + 1 :] if self in finders else []
        able = (finder for finder in later if hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path, target) for finder in able)), None)

    def _hide(self, name: str) -> None:
        if name in _NAMES and _file_of(sys.modules.get(name)):
            self._hidden[name] = _take(name)

    def _is_the_program_s(self, name: str) -> bool:
        file = _file_of(sys.modules.get(name))
        library = PathFinder.find_spec(name, self._path) if file else None
        return library is not None and library.origin != file


class _HandOver:
    """A loader that gives the module that flopsx has loaded, since few can be loaded twice."""

    def __init__(self, loader: Any, name: str, hidden: dict[str, dict[str, ModuleType]]) -> None:
        self._loader = loader
        self._name = name
        self._hidden = hidden
        self._modules = hidden[name]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(vars(self._modules[self._name]))  # for whoever holds the blank one
        sys.modules.update(self._modules)
        self._hidden.pop(self._name, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _file_of(module: ModuleType | None) -> str | None:
    """Return a module's file, or None for a built-in module, which no file can shadow."""
    spec = getattr(module, "__spec__", None)
    return spec.origin if spec is not None and spec.has_location else None


def _take(package: str) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}
