"""The few lines at the head of a report."""

from collections.abc import Iterator

from flopsx import units
from flopsx.analysis.breakdown import breakdown
from flopsx.analysis.findings.memory import describe_request
from flopsx.analysis.op_groups import may_have_macs
from flopsx.analysis.summary import Analyzed
from flopsx.reports.summary import plan
from flopsx.reports.summary.gpu import busy_time_lines
from flopsx.reports.summary.hang import describe_hang
from flopsx.reports.summary.ranks import compared, ranks_phrase
from flopsx.reports.summary.steps import one_step, other_times
from flopsx.result.caveat import HIDDEN_WORK
from flopsx.result.parts.memory import Memory, describe_kinds
from flopsx.units import describe_bytes, where

_LEAST_PART = 0.005
_LEAST_MFU = 0.001  # a lower bound below this says nothing
_ANY_WORK = (None, "fused", "custom")  # the families that do not tell whether an op has MACs
_BY_LENGTHS = ("attention", "product")
# The words for a figure, by whether some counts are too low and whether some are too high.
_BOUNDS = {
    (False, False): "",
    (True, False): "at least ",
    (False, True): "at most ",
    (True, True): "roughly ",
}


def headline(profile: Analyzed) -> str:
    total = profile.total
    wall = "" if profile.wall_seconds is None else f" in {units.duration(profile.wall_seconds)}"
    if profile.trace:
        steps = f" of {units.plural(profile.steps, 'step')}" * profile.trace.has_steps
        return f"flopsx: a trace{steps}{ranks_phrase(profile)}{wall}"
    details = [f"{units.count(total.trainable_params)} trainable"]
    if total.active_params != total.params:
        details.append(f"{units.count(total.active_params)} active per token")
    details.append(f"{units.count(total.param_bytes)}B")
    if (profile.rank or profile.job) and total.local_params != total.params:
        where = "on this rank" if profile.rank else "at most on a rank"
        details.append(f"{units.count(total.local_params)} {where}")
    return (
        f"flopsx: {units.plural(profile.steps, 'step')}{ranks_phrase(profile)}{wall}; "
        f"{units.count(total.params)} parameters ({', '.join(details)})"
    )


def opening(profile: Analyzed) -> list[str]:
    """Returns the lines above the findings. A plan's verdict, or a hang, comes first."""
    lines, first = summary_lines(profile), len(plan.answer(profile))
    first = first + len(_breakdown(profile)) if first else bool(profile.hang)
    return [*lines[:first], headline(profile), *lines[first:]]


def title_and_summary(profile: Analyzed) -> list[str]:
    """Returns the same lines for a document, which takes the first of them as its title."""
    return opening(profile) if profile.hang else [headline(profile), *summary_lines(profile)]


def summary_lines(profile: Analyzed) -> list[str]:
    """Returns the summary lines other than the headline, the most important first."""
    if answer := plan.answer(profile):
        return [*answer, *_breakdown(profile), *_work(profile), *measured(profile)]
    failure = profile.memory and profile.memory.out_of_memory
    return [
        *([describe_hang(profile.hang)] if profile.hang else ()),
        *([describe_request(failure)] if failure else ()),
        *one_step(profile),
        *_breakdown(profile),
        *compared(profile),
        *_work(profile),
        *_rates(profile),
        *other_times(profile),
        *plan.distance(profile),
        *busy_time_lines(profile),
        *(_memory(profile.memory) if profile.memory else ()),
        *measured(profile),
    ]


def measured(profile: Analyzed) -> list[str]:
    """Returns a line about the call that `measure()` ran, or none for other profiles."""
    if (call := profile.call) is None or profile.plan:
        return []
    mode = "with some modules in train mode" if call.mode == "mixed" else f"in {call.mode} mode"
    return [
        f"Measured {call.text} {mode}, {'with backward' if call.backward else 'under no_grad'}."
    ]


def _breakdown(profile: Analyzed) -> list[str]:
    parts = breakdown(profile)
    if not (whole := sum(parts.values())):
        return []
    shares = [f"{n / whole:.0%} {name}" for name, n in parts.items() if n >= _LEAST_PART * whole]
    if len(shares) == 1 and profile.wall_seconds is None:
        return []
    is_mean = profile.steps > 1 and profile.wall_seconds is not None
    subject = "A mean step" if is_mean else "The step"
    subject = "The trace" if profile.trace and not profile.trace.has_steps else subject
    return [f"{subject} takes {units.duration(whole)}: {', '.join(shares)}."]


def _work(profile: Analyzed) -> list[str]:
    whole, steps = profile.total.all_phases, profile.steps
    if not (profile.ops or profile.total.calls or profile.collectives):
        return ["No op or module ran while it was observed."] * (whole.flops is not None)
    if not (whole.flops and steps):
        return []
    macs = f"{units.count(whole.macs / steps)} MACs and " if whole.macs else ""
    subject = "The trace has" if profile.trace and not profile.trace.has_steps else "A step is"
    flops = f"{units.count(whole.flops / steps)} FLOPs"
    if profile.job:
        flops += ", on all ranks together"
    elif profile.plan and profile.plan.gpus > 1:
        flops += " on one GPU" + " of each stage together" * bool(profile.plan.stages)
    return [f"{subject} {_at_least(profile)}{macs}{flops}."]


def _at_least(profile: Analyzed) -> str:
    return "at least " if profile.analysis.is_lower_bound else ""


def _memory(memory: Memory) -> Iterator[str]:
    if not memory.peak_bytes:
        return
    line = f"Peak memory on {memory.device}"
    line += "" if memory.rank is None else f" of rank {memory.rank}"
    line += f" is {describe_bytes(memory.peak_bytes)}"
    line += f", {where(memory.peak_module)} ({memory.peak_phase})" if memory.peak_phase else ""
    line += f": {describe_kinds(memory.by_kind)}."
    if memory.reserved_bytes:
        beyond = max(0, memory.reserved_bytes - memory.peak_bytes)
        line += f" The allocator reserved {describe_bytes(beyond)} beyond it."
    yield line


def _rates(profile: Analyzed) -> list[str]:
    """Returns a line with the achieved rates, or none if they are unknown."""
    analysis = profile.analysis
    if not (analysis.flops_per_second or analysis.bytes_per_second):
        return []
    environment = profile.environment
    count = f"{environment.device_count} × " if environment.device_count > 1 else ""
    unknown = "a CPU" if environment.device_type == "cpu" else "an unknown device"
    # Without its lengths, an op is counted as if every sequence were the longest.
    is_high = any(op.accuracy == "upper bound" and op.family in _BY_LENGTHS for op in profile.ops)
    bound = _BOUNDS[analysis.is_lower_bound, is_high]
    line = (
        f"Achieved {bound}{units.count(analysis.flops_per_second)} FLOP/s and "
        f"{units.count(analysis.bytes_per_second)}B/s of memory traffic on "
        f"{count}{environment.device_name or unknown}"
    )
    if analysis.mfu is None or analysis.hfu is None:
        return [f"{line}. No MFU, since {analysis.usage.why_no_mfu}: see --peaks, or with_peaks()."]
    mfu, hfu = units.percent(analysis.mfu), units.percent(analysis.hfu)
    is_low = _lacks_macs(profile)
    if is_low and analysis.mfu < _LEAST_MFU:
        return [
            f"{line}; the MFU is not known, since some matrix multiplications may be uncounted."
        ]
    return [f"{line}; MFU {_BOUNDS[is_low, is_high]}{mfu}, HFU {_BOUNDS[is_low, is_high]}{hfu}."]


def _lacks_macs(profile: Analyzed) -> bool:
    unknown = (op for op in profile.ops if op.accuracy == "uncounted")
    is_hidden = any(each.kind == HIDDEN_WORK for each in profile.caveats)
    return is_hidden or any(may_have_macs(op) or op.family in _ANY_WORK for op in unknown)
