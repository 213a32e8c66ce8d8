"""A profile whose tables are made when they are first read, so that taking a window is quick."""

from collections.abc import Callable
from typing import Any

from flopsx.facade import Profile

_BUILD = "_build"


class _Deferred(Profile):
    """It has some of its fields. Any other attribute turns it into a plain Profile."""

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name not in state and (build := state.get(_BUILD)):
            state.update(vars(build()))
            object.__setattr__(self, "__class__", Profile)
            state.pop(_BUILD, None)
        return object.__getattribute__(self, name)


def deferred(build: Callable[[], Profile], **known: Any) -> Profile:
    profile = object.__new__(_Deferred)
    object.__getattribute__(profile, "__dict__").update(known, **{_BUILD: build})
    return profile
