"""What a profile says about torch.compile's own work."""

from typing import NamedTuple

from flopsx.result.caveat import RECOMPILES
from flopsx.result.profile import ProfileData

# The first is how torch.compile learns which sizes vary.
_LEAST_RECOMPILES = 2


class Recompiling(NamedTuple):
    share: float  # of the time that the steps and the recompiles took together
    text: str


def recompiling(profile: ProfileData, wall: float | None) -> Recompiling | None:
    found = [each for each in profile.caveats if each.kind == RECOMPILES]
    worst = max(found, key=lambda each: each.count or 0, default=None)
    if worst is None or (worst.count or 0) < _LEAST_RECOMPILES:
        return None
    seconds = profile.recompile_seconds
    share = seconds / (seconds + wall) if wall else 0.0
    cost = f"{seconds:.1f} s" + (f", {share:.0%} of the time" if wall else "")
    return Recompiling(
        share,
        f"torch.compile keeps recompiling: {worst.count} times, for {cost}. {worst.subject}. Keep "
        "that value fixed, pad sizes to a few buckets, or compile with dynamic=True.",
    )
