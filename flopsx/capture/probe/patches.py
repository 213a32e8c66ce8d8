"""Wraps methods of other modules for a while, including modules not yet imported."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from flopsx.capture.compile.uncompiled import never_compiled, passes_through

Method = Callable[..., Any]


class Patch(NamedTuple):
    module: str
    owner: str  # a class in that module, or "" for the module itself
    attribute: str
    around: Method  # gets the method that was there, and then the arguments of the call


class _Applied:
    """Another library may wrap ours in turn. Ours then stays, and has to do nothing."""

    def __init__(self, owner: type | ModuleType, patch: Patch) -> None:
        original = vars(owner)[patch.attribute]
        around: Method | None = patch.around

        @functools.wraps(original)
        @passes_through
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (chosen := around) is None:
                return original(*args, **kwargs)
            return chosen(original, *args, **kwargs)

        def undo() -> None:
            nonlocal around
            around = None
            if vars(owner).get(patch.attribute) is wrapper:
                setattr(owner, patch.attribute, original)

        self.wrapper, self.undo = wrapper, undo


class Patches:
    """A patch whose target does not exist is skipped, and its name is added to `missing`.

    However far `apply()` or `undo()` got, calling `undo()` puts everything back.
    """

    def __init__(self, patches: Sequence[Patch]) -> None:
        self.missing: set[str] = set()
        self._patches = patches
        self._applied: list[_Applied] = []

    def apply(self) -> None:
        for patch in self._patches:
            if patch.module in sys.modules:
                self.apply_one(patch)
            else:
                _imports.await_module(self, patch)

    def apply_one(self, patch: Patch) -> None:
        module = sys.modules.get(patch.module)
        owner = getattr(module, patch.owner, None) if patch.owner else module
        if isinstance(owner, type | ModuleType) and callable(vars(owner).get(patch.attribute)):
            self.apply_to(owner, patch)
        else:
            self.missing.add(".".join(filter(None, patch[:3])))

    def apply_to(self, owner: type | ModuleType, patch: Patch) -> None:
        self._applied.append(_Applied(owner, patch))
        setattr(owner, patch.attribute, self._applied[-1].wrapper)

    def undo(self) -> None:
        _imports.forget(self)
        for applied in reversed(self._applied):
            applied.undo()
        self._applied = []


class _Imports:
    """An import hook that patches a module which the program imports while it is profiled."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Patches, Patch]] = []

    def await_module(self, patches: Patches, patch: Patch) -> None:
        self._waiting = [*self._waiting, (patches, patch)]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def forget(self, patches: Patches) -> None:
        self._waiting = [each for each in self._waiting if each[0] is not patches]
        if not self._waiting and self in sys.meta_path:
            sys.meta_path.remove(self)

    @never_compiled
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        if self not in finders or all(patch.module != name for _, patch in self._waiting):
            return None
        later = (each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_patch(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                for patches, patch in self._waiting:
                    if patch.module == module.__name__:
                        patches.apply_one(patch)

            loader.exec_module = execute_then_patch
        return spec


_imports = _Imports()
