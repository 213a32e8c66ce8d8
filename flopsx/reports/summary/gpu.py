"""The sentences about how busy the GPU was, and with what, from kernel records."""

from collections.abc import Iterator

from flopsx import units
from flopsx.analysis.summary import Analyzed
from flopsx.reports.table.folding import common_name
from flopsx.result.caveat import KERNEL_RECORDS_ENDED
from flopsx.result.environment import Trace
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.profile import ProfileData, steps_of_all_ranks

_KINDS = {
    "product": "matrix products",
    "convolution": "convolutions",
    "attention": "attention",
    "communication": "communication",
    "normalization": "normalization",
    "pointwise": "pointwise ops",
    "fused": "fused kernels",
    "copy": "copies",
}
_LEAST_KIND, _LEAST_BACKLOG, _LEAST_UNEXPLAINED = 0.05, 0.02, 0.15
_USUAL_GAP_SECONDS = 5e-6  # between two kernels that are both queued


def busy_time_lines(profile: Analyzed) -> list[str]:
    """Returns a few lines, or none unless kernel records cover all the steps."""
    shown = (profile.trace and profile.analysis.steady) or profile
    busy = shown.total.all_phases.busy_seconds
    wall = shown.wall_seconds if profile.trace else profile.analysis.usage.seconds
    is_partial = any(each.kind == KERNEL_RECORDS_ENDED for each in profile.caveats)
    if busy is None or not wall or is_partial:
        return []
    whole = max(busy, wall * max(1, profile.environment.device_count))
    count = steps_of_all_ranks(profile)
    line = (
        f"The GPU was busy for {units.duration(busy / count)}{' a step' * (count > 1)} "
        f"({busy / whole:.0%}) and idle for {units.duration((whole - busy) / count)}."
        f"{_waiting(shown, count)}"
    )
    if not (trace := profile.trace):
        return [line]
    gaps = _USUAL_GAP_SECONDS * (trace.kernels + trace.copies)
    unexplained = whole - busy - shown.total.all_phases.device_wait_seconds
    if unexplained - gaps >= _LEAST_UNEXPLAINED * whole:
        line += (
            f" For {units.duration(unexplained / count)} it had work queued and yet ran nothing "
            "that is in the trace: kernels may be missing, or another process used the GPU."
        )
    return [*_backlog(trace, wall), line, *_kinds(shown)]


def _waiting(profile: ProfileData, count: int) -> str:
    alike = grouped(profile.modules, lambda node: (units.block_pattern(node.name), node.type))
    groups = [[profile.total], *alike.values()]
    waits = [sum(node.own.all_phases.device_wait_seconds for node in nodes) for nodes in groups]
    if not (worst := max(waits)):
        return ""
    text = f" It waited {units.duration(sum(waits) / count)} for the host"
    if not alike:
        return f"{text}."
    index = waits.index(worst)
    name = common_name(node.name for node in groups[index]) if index else None
    return f"{text}, most of all for code {units.where(name)}: {units.duration(worst / count)}."


def _backlog(trace: Trace, wall: float) -> Iterator[str]:
    if trace.backlog_seconds >= _LEAST_BACKLOG * wall:
        yield (
            f"For the first {units.duration(trace.backlog_seconds)}, the GPU had a backlog from "
            "before the trace. Only the first line and totals include that time."
        )


def _kinds(profile: ProfileData) -> Iterator[str]:
    times = sum_by_key(
        (_KINDS.get(op.family or ""), op.kernel_seconds or 0.0) for op in profile.ops
    )
    whole = sum(times.values())
    named = [kind for kind in times if kind and times[kind] > _LEAST_KIND * whole]
    named.sort(key=lambda kind: -times[kind])
    if named:
        yield f"Kernel time: {', '.join(f'{times[kind] / whole:.0%} {kind}' for kind in named)}."
