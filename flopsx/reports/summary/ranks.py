"""The sentences of a report about a job's ranks."""

from collections.abc import Iterator

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.result.ranks import PartlyUsed, describe_ranks
from flopsx.units import excerpt


def ranks_phrase(profile: Analyzed) -> str:
    """Returns the part of the headline that says which ranks the profile covers."""
    if job := profile.job:
        part = "" if len(job.ranks) == job.world_size else f"{len(job.ranks):,} of "
        return f" on {part}{units.plural(job.world_size, 'rank')}"
    return f" on rank {profile.rank.number} of {profile.rank.world_size:,}" if profile.rank else ""


def compared(profile: Analyzed) -> list[str]:
    """Returns a line on how long the ranks of a job work, whether or not they differ."""
    spreads = profile.job.spreads if profile.job else ()
    if not (step := next((n for n in spreads if n.module is None and n.ranks > 1), None)):
        return []
    fastest, median, slowest = (units.duration(each.seconds) for each in step[2:])
    middle = f", the median one {median}," if step.ranks > 2 else ""
    return [
        f"Without their waits for each other, the slowest rank ({step.slowest.rank}) works "
        f"{slowest} a step{middle} and the fastest ({step.fastest.rank}) {fastest}."
    ]


def rank_remarks(profile: Analyzed) -> Iterator[str]:
    if profile.job:
        yield "A parameter counts once, even if ranks share it. Wall time is the longest rank's."
        if partly := profile.job.partly_used:
            named = excerpt(partly, _partly_used, "job.partly_used")
            yield f"Parameters that only some ranks used: {'; '.join(named)}."
    elif profile.rank and profile.rank.world_size > 1:
        yield "Counts and times are this rank's own. `flopsx merge` combines the ranks."
    if profile.collectives and not profile.transfers and profile.wall_seconds is not None:
        yield (
            "Communication shows the time that a rank waited, which is part of its module's time. "
            "How long a transfer took while it overlapped other work cannot be seen."
        )
    if any(row.device_seconds is not None for row in profile.collectives):
        yield "A wait on a side stream, as FSDP's are, need not have held up the computation."


def _partly_used(each: PartlyUsed) -> str:
    return (
        f"{each.name} ({each.size:,} elements), used on {describe_ranks(each.used_on)} but "
        f"not on {describe_ranks(each.unused_on)}"
    )
