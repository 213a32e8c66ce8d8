"""Finds where one pass ends and the next begins, from the outermost module calls."""

from collections.abc import Callable

from flopsx.capture.modules.sites import Site


class CalledAgain:
    """Calls `on_boundary` whenever a model is called for the second time since the last one."""

    def __init__(self, on_boundary: Callable[[], None]) -> None:
        self._on_boundary = on_boundary
        self._called: set[Site] = set()

    def __call__(self, site: Site) -> None:
        if site in self._called:
            self._called.clear()
            self._on_boundary()
        self._called.add(site)
