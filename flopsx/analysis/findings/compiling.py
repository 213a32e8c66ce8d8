"""What a profile says about torch.compile's own work."""

from typing import NamedTuple

from flopsx.result.profile import ProfileData

# Kinds of caveat. They count the recompiles of one function, and the milliseconds of all.
RECOMPILES = "recompiles"
RECOMPILE_TIME = "recompile time"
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
    seconds = sum(each.count or 0 for each in profile.caveats if each.kind == RECOMPILE_TIME) / 1e3
    share = seconds / (seconds + wall) if wall else 0.0
    cost = f"{seconds:.1f} s" + (f", {share:.0%} of the time" if wall else "")
    return Recompiling(
        share,
        f"torch.compile keeps recompiling: {worst.count} times, for {cost}. {worst.subject}. Keep "
        "that value fixed, pad sizes to a few buckets, or compile with dynamic=True.",
    )
