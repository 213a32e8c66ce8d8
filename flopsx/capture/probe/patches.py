"""Wraps methods of other libraries for a while, including those that are imported later."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import wrapt

from flopsx.capture.native import native
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled

Method = Callable[..., Any]


class Patch(NamedTuple):
    module: str
    owner: str | type  # a class in that module or its name, or "" for the module itself
    attribute: str
    around: Method  # is called with the original method, and then the call's arguments


class _Active(list[Method]):
    """Holds a wrapper's `around` until the wrapper is removed. A pickled copy is empty.

    cloudpickle copies a script's classes with the closures of their methods.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class Patches:
    """A group of patches. One whose target does not exist is skipped, and named in `missing`.

    However far `apply()` or `undo()` got, calling `undo()` restores every method.
    """

    def __init__(self, patches: Iterable[Patch]) -> None:
        self.missing: set[str] = set()
        self._patches = list(patches)
        self._undo: dict[object, Callable[[], None]] = {}

    def apply(self, only_in: str | None = None) -> None:
        """Apply the patches that are not yet in place, each as soon as its module is imported."""
        _applied[self] = None
        for patch in self._patches:
            if only_in not in (None, patch.module):
                continue
            if isinstance(patch.owner, type):
                self.wrap(patch.owner, patch.attribute, patch.around)
            elif module := sys.modules.get(patch.module):
                self._apply_in(module, patch.owner, patch)
            elif patch.module not in _awaited:
                _awaited.add(patch.module)
                wrapt.register_post_import_hook(_on_import, patch.module)

    def _apply_in(self, module: ModuleType, kind: str, patch: Patch) -> None:
        owner = getattr(module, kind, None) if kind else module
        name = ".".join(filter(None, (patch.module, kind, patch.attribute)))
        if isinstance(owner, type | ModuleType) and callable(vars(owner).get(patch.attribute)):
            self.wrap(owner, patch.attribute, patch.around)
            self.missing.discard(name)  # its module may have been half imported at the last try
        else:
            self.missing.add(name)

    def wrap(self, owner: type | ModuleType, attribute: str, around: Method) -> None:
        if (owner, attribute, around) in self._undo:
            return
        original = vars(owner)[attribute]
        active = _Active([around])

        @functools.wraps(original)
        @only_callees_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                for each in active:
                    return each(original, *args, **kwargs)
            return original(*args, **kwargs)

        def undo() -> None:
            active.clear()  # If another library has wrapped the wrapper, it has to stay.
            if vars(owner).get(attribute) is wrapper:
                setattr(owner, attribute, original)

        self._undo[owner, attribute, around] = undo
        setattr(owner, attribute, wrapper)

    def undo(self) -> None:
        _applied.pop(self, None)
        for undo in reversed(list(self._undo.values())):
            undo()
        self._undo = {}


_applied: dict[Patches, None] = {}
_awaited: set[str] = set()  # wrapt cannot remove a hook, so each module gets at most one


@never_compiled
def _on_import(module: ModuleType) -> None:
    _awaited.discard(module.__name__)
    for patches in list(_applied):
        # A target may have been missed because its module was only half imported.
        patches.apply(only_in=None if patches.missing else module.__name__)


# The first hook adds wrapt's finder to sys.meta_path for good. A profile must leave that unchanged.
wrapt.register_post_import_hook(_on_import, "torch")


def in_classes(kinds: Iterable[type], attribute: str, around: Method) -> list[Patch]:
    """Return a patch for each of the classes that defines this method itself."""
    owners = (each for each in kinds if isinstance(vars(each).get(attribute), FunctionType))
    return [Patch(each.__module__, each, attribute, around) for each in owners]


def scoped(enter: Callable[..., int]) -> Method:
    """Make a wrapper that runs its method in the scope that `enter` opens, given the arguments."""

    @only_callees_compiled
    def around(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        token = enter(*args, **kwargs)
        try:
            return method(*args, **kwargs)
        finally:
            native.leave(token)

    only_callees_compiled(getattr(enter, "__func__", enter))
    return around


def followed_by(action: Callable[..., None]) -> Method:
    """Make a wrapper that calls `action` with the same arguments once its method has returned."""

    @only_callees_compiled
    def around(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action(*args, **kwargs)
        return result

    never_compiled(getattr(action, "__func__", action))
    return around
