"""Finds functions that torch.compile compiles again and again."""

from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.result.caveat import RECOMPILES

# One recompile is normal: that is how torch.compile learns which sizes vary.
_LEAST_RECOMPILES = 2


def recompiling(evidence: Evidence) -> Iterator[Finding]:
    """The finding's share is of the time that the steps and the recompiles took together."""
    found = [each for each in evidence.profile.caveats if each.kind == RECOMPILES]
    worst = max(found, key=lambda each: each.count or 0, default=None)
    if worst is None or (worst.count or 0) < _LEAST_RECOMPILES:
        return
    seconds, wall = evidence.profile.recompile_seconds, evidence.wall
    share = seconds / (seconds + wall) if wall else 0.0
    cost = f"{seconds:.1f} s" + (f", {share:.0%} of the time" if wall else "")
    text = (
        f"torch.compile keeps recompiling: {worst.count} times, for {cost}. {worst.subject}. Keep "
        "that value fixed, pad sizes to a few buckets, or compile with dynamic=True."
    )
    yield Finding("recompile", share, text)
