"""The remarks that end a report: what the profile could not see, and its conventions."""

from itertools import chain

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary import plan
from flopsx.reports.summary.ranks import rank_remarks
from flopsx.reports.table.columns import AT_LEAST
from flopsx.result.cost import by_phase
from flopsx.result.environment import COUNTING_RULES
from flopsx.result.metrics import device_seconds_of, is_too_short_for_events
from flopsx.result.op import UncountedOp
from flopsx.result.parts.unused import describe_unused

_CONVENTIONS = (
    "A MAC is a multiply-add of a matrix multiplication. FLOPs are 2 × MACs plus all other "
    "arithmetic. Traffic is the bytes that ops read and write."
)
_NOTABLE_OVERHEAD = 0.005


def remarks(profile: Analyzed, peaks: bool = True) -> list[str]:
    """Returns the caveats that apply to the profile, and then the counting conventions."""
    whole = profile.total.all_phases
    found = []
    if masked := sum(op.masked_macs or 0 for op in profile.ops):
        found.append(
            "Attention is counted in full, although its masks let kernels skip "
            f"{masked / (whole.macs or 1):.1%} of all MACs."
        )
    if bounded := sorted({op.name for op in profile.ops if op.accuracy == "upper bound"}):
        cause = "the trace lacks values" if profile.trace else "the lengths could not be read"
        found.append(f"Upper bounds, since {cause}: {', '.join(bounded)}.")
    if whole.launch_seconds and _has_unresolved(profile):
        found.append(
            f"{AT_LEAST} marks a lower bound, which has no rate: events cannot time a kernel that "
            f"ends about as soon as it is launched. Such kernels ran for at most "
            f'{units.duration(whole.launch_seconds)} more. timing="kernels" times each.'
        )
    if whole.shared_seconds and whole.seconds:
        found.append(
            f"{units.percent(whole.shared_seconds / whole.seconds)} of the time is shared: that of "
            "fused kernels that span modules, divided among them by their traffic."
        )
    if profile.uncounted and whole.macs is not None:
        found.append(_uncounted(profile, whole.seconds))
    if profile.unused_parameters:
        found.append(f"Unused parameters: {'; '.join(describe_unused(profile.unused_parameters))}.")
    if profile.dropped_timings:
        found.append(
            f"{units.plural(profile.dropped_timings, 'device timing')} dropped, so stream times "
            "are too low and rates too high. Counts are not affected."
        )
    overhead, wall = profile.overhead_seconds, profile.wall_seconds
    if overhead and wall and overhead >= _NOTABLE_OVERHEAD * wall:
        found.append(
            f"flopsx itself took about {units.duration(overhead)} ({overhead / wall:.1%}), which "
            "host times include."
        )
    found += [*plan.assumptions(profile), *rank_remarks(profile), *profile.notes]
    if whole.macs is None and profile.trace:
        return found
    if whole.macs is None:
        return [*found, 'Nothing is counted, because detail="module" only times modules.']
    rules = profile.environment.counting_rules
    found += _peaks(profile) if peaks and profile.ops else []
    return [*found, _CONVENTIONS if rules == COUNTING_RULES else rules]


def _has_unresolved(profile: Analyzed) -> bool:
    nodes = (profile.total, *profile.modules)
    costs = (cost for node in nodes for cost in by_phase(node.own))
    return any(map(is_too_short_for_events, chain(profile.ops, costs)))


def peaks_used(profile: Analyzed) -> dict[str, float]:
    """Returns the peaks of the precisions that ops with MACs ran in, or else that of float32."""
    roofline = profile.analysis.roofline
    used = {roofline.precision(op) for op in profile.ops if op.macs} or {"float32"}
    return {name: rate for name, rate in roofline.peak_flops.items() if name in used}


def _peaks(profile: Analyzed) -> list[str]:
    analysis = profile.analysis
    if (peaks := analysis.peaks) is None:
        return []
    rates = [f"{name} {units.count(rate)} FLOP/s" for name, rate in peaks_used(profile).items()]
    rates += [f"memory {units.count(peaks.bandwidth)}B/s"] if peaks.bandwidth else []
    parts = [f"Peaks ({peaks.source}): {', '.join(rates) or 'none that applies'}."]
    if analysis.mfu is not None:
        parts.append(
            "MFU is the share of the peak that forward and backward reach, and HFU adds "
            "recomputation."
        )
    if (analysis.hfu or 0) > 1:
        parts.append("Over 100% means that the peak is too low, or that masked work was skipped.")
    return parts


def _uncounted(profile: Analyzed, total_seconds: float | None) -> str:
    on_device = device_seconds_of(profile.total.all_phases) is not None

    def describe(op: UncountedOp) -> str:
        seconds = device_seconds_of(op) if on_device else op.seconds
        share = seconds and total_seconds and units.percent(seconds / total_seconds)
        of_time = f", {share} of the time" if share else ""
        return f"{op.name} ({units.plural(op.calls, 'call')}{of_time})"

    parts = units.excerpt(profile.uncounted, describe, "uncounted")
    cause = "flopsx has no formula for them" + " or the trace lacks their arguments" * bool(
        profile.trace
    )
    return f"Not counted, because {cause}: {'; '.join(parts)}."
