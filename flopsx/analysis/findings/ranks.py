"""Finds waits for communication, and the ranks that the others wait for."""

import math
from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.result.grouping import sum_by_key
from flopsx.result.parts.lines import describe_line
from flopsx.result.ranks import Collective
from flopsx.units import block_pattern, describe_bytes, describe_seconds

_LEAST_WAITING = 0.1
# A call of fewer bytes takes as long as its latency, on any link.
_MANY_CALLS, _SMALL_BYTES = 8, 64_000
_OF_PROCESS_GROUPS = ("kernel::nccl", "kernel::rccl")  # the collectives have these kernels too


def communication(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    waits = sum_by_key((_kind_of(row), lost_by(row)) for row in profile.collectives)
    # Some libraries communicate in kernels of their own, on the stream that computes.
    for op in profile.ops:
        if op.family == "communication" and not op.name.startswith(_OF_PROCESS_GROUPS):
            waits[op.name, block_pattern(op.module)] += op.kernel_seconds or 0.0
    seconds = sum(waits.values())
    if seconds >= _LEAST_WAITING * evidence.wall:
        name, module = max(waits, key=waits.__getitem__)
        rows = [row for row in profile.collectives if _kind_of(row) == (name, module)]
        line = evidence.line_of_call(name, module, rows[0].phase) if rows else None
        text = (
            f"{evidence.describe_time(seconds)} is spent waiting for communication, most of all "
            f"for {name} {evidence.where(module)}{describe_line(line)}. "
            f"{_rate(evidence, rows)}{_remedy(evidence, name, rows)}"
        )
        yield Finding("communication", evidence.share(seconds), text, module, name).at(line)


def _kind_of(row: Collective) -> tuple[str, str | None]:
    return row.name, block_pattern(row.module)


def lost_by(row: Collective) -> float:
    """With kernel records, only what no computation hid is lost, however long the host waited."""
    return (row.wait_seconds or 0.0) if row.busy_seconds is None else row.busy_seconds


def _rate(evidence: Evidence, rows: list[Collective]) -> str:
    """Describes the rate of the kernels beside the link's, which tells waiting from sending."""
    known = [row for row in rows if row.bytes and row.kernel_seconds]
    if not known:
        return ""
    rate = sum(row.bytes or 0 for row in known) / sum(row.kernel_seconds or 0.0 for row in known)
    peaks, size = evidence.roofline.peaks, max(row.group_size or math.inf for row in known)
    link = peaks.link if peaks and size <= peaks.node_size else None
    beside = f", where the card's link can carry {describe_bytes(link)}/s" if link else ""
    return f"Its kernels get through {describe_bytes(rate)}/s of buffers{beside}. "


def _remedy(evidence: Evidence, name: str, rows: list[Collective]) -> str:
    job = evidence.profile.job
    if job and job.stragglers:
        return f"The time includes waiting for rank {job.stragglers[0].rank}: begin there."
    if name == "all_reduce" and (times := _reductions_a_step(evidence)) > 1:
        return (
            f"Gradients are reduced {times} times a step: accumulate all but the last micro-batch "
            "under no_sync()."
        )
    calls, sent = sum(row.calls for row in rows), sum(row.bytes or 0 for row in rows)
    is_in_one_place = calls >= _MANY_CALLS * evidence.steps * len({row.module for row in rows})
    if is_in_one_place and 0 < sent < _SMALL_BYTES * calls:
        return (
            f"These are {calls / evidence.steps:,.0f} calls a step of only "
            f"{describe_bytes(sent / calls)} each: join the tensors, and make one call."
        )
    if job is None:
        return "The time includes waiting for slower ranks: merge the ranks' profiles to find them."
    if len(job.ranks) < job.world_size:
        return "The time includes waiting for slower ranks, which may be among the missing ones."
    return "No rank is slower throughout: send fewer bytes, or do more work between exchanges."


def _reductions_a_step(evidence: Evidence) -> int:
    """Returns the model's calls per step if each backward reduced all gradients, and else 1."""
    total = evidence.profile.total
    trained = (total.param_bytes or 0) * (total.trainable_params or 0) / (total.params or 1)
    model = max(total.children, key=lambda node: node.trainable_params or 0, default=total)
    rows = (row for row in evidence.profile.collectives if row.name == "all_reduce")
    sent = sum(row.bytes or 0 for row in rows if row.phase == "backward")
    if not sent or abs(sent - model.calls * trained) > 0.1 * sent:
        return 1
    return model.calls // evidence.steps


def stragglers(evidence: Evidence) -> Iterator[Finding]:
    if (job := evidence.profile.job) is None:
        return
    loading = dict(job.waits_for_data)
    for each in job.stragglers:
        module, for_data = each.module, loading.get(each.rank, 0.0)
        if 2 * for_data > each.lost_seconds:
            module = None
            cause = (
                f". It waits {describe_seconds(for_data)} longer for its DataLoader: look at its "
                "share of the data, its storage and its workers."
            )
        else:
            is_most = 2 * each.module_seconds > each.lost_seconds
            part = "most" if is_most else describe_seconds(each.module_seconds)
            cause = f", {part} of it {evidence.where(module)}. "
            cause += (
                "Look at its input, and at what only this rank does, such as logging or saving."
                if module is None
                else "Compare its inputs' sizes and its device with the others'."
            )
        text = (
            f"Rank {each.rank} is a straggler: it works {describe_seconds(each.lost_seconds)} a "
            f"step ({each.share:.0%}) longer than the median rank{cause}"
        )
        yield Finding("straggler", each.share, text, module)
