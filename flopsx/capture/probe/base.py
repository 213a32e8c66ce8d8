"""The interface of a probe: one feature of capture."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.modules.sites import Site
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.patches import Patch, Patches
from flopsx.capture.warning import Problems
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.options import Options

_SAMPLING_PERIOD = 16


class Probe:
    """A session tells its probes of these events. A probe overrides only those that it needs.

    The `patches` are in place while the session runs. A patch whose target is missing, and
    everything in `problems`, becomes a caveat of the profile.
    """

    def __init__(self, context: Context, patches: Iterable[Patch] = ()) -> None:
        self.context = context
        self.patches = Patches(patches)
        self.problems = Problems()

    @staticmethod
    def is_wanted(options: Options) -> bool:
        """A probe that is not wanted is never made, so a feature that is off costs nothing."""
        return True

    def start(self) -> None:
        """The session starts, or starts again after a stop."""
        self.patches.apply()

    def on_site(self, site: Site, module: nn.Module) -> None:
        """A module with parameters has been found, or has been read again."""

    def on_observing(self) -> None:
        """`context.is_observing` may have changed, or an excluded period has begun or ended."""

    def on_step(self, index: int, was_observed: bool) -> None:
        """The step with this index has ended. Of many unobserved steps, only some are told."""

    def before_stop(self) -> None:
        """The session is about to stop in an orderly way, and all hooks are still in place."""

    def stop(self) -> None:
        """Remove all hooks. This may be called at any time and repeatedly, and must not raise."""
        self.patches.undo()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        """Return the values that `contribute()` will find in `draft.totals`.

        A number is a running total, of which a window gets the increase. `waits` says that the
        device has finished its work, so that the probe may read from it.
        """
        return {}

    def contribute(self, draft: Draft) -> None:
        """Add figures and caveats to a profile. For a window, this may come long after its end."""


def is_sampled_step(index: int) -> bool:
    """Whether to do a check that is too slow for every step: in the first 16, then one in 16."""
    return index < _SAMPLING_PERIOD or index % _SAMPLING_PERIOD == 0
