"""Finds waits for communication, and the ranks that the others wait for."""

from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import sum_by_key
from flopsx.units import block_pattern, describe_seconds, where

_LEAST_WAITING = 0.1


def communication(evidence: Evidence) -> Iterator[Finding]:
    # `busy_seconds` is a wait of the device's, which the host did not share.
    waits = sum_by_key(
        ((row.name, block_pattern(row.module)), (row.wait_seconds or 0) + (row.busy_seconds or 0))
        for row in evidence.profile.collectives
    )
    seconds = sum(waits.values())
    if seconds >= _LEAST_WAITING * evidence.wall:
        name, module = max(waits, key=waits.__getitem__)
        text = (
            f"{evidence.time(seconds)} is spent waiting for communication, most of all for {name} "
            f"{where(module)}. {_remedy(evidence, name)}"
        )
        yield Finding("communication", evidence.share(seconds), text, module, name)


def _remedy(evidence: Evidence, name: str) -> str:
    job = evidence.profile.job
    if job and job.stragglers:
        return f"That includes waiting for rank {job.stragglers[0].rank}: begin there."
    if name == "all_reduce" and (times := _reductions_a_step(evidence)) > 1:
        return (
            f"Gradients are reduced {times} times a step: accumulate all but the last micro-batch "
            "under no_sync()."
        )
    if job is None:
        return "That includes waiting for slower ranks: merge the ranks' profiles to find them."
    return "No rank is slower throughout: send fewer bytes, or do more work between exchanges."


def _reductions_a_step(evidence: Evidence) -> int:
    """Returns the model's calls per step if each backward reduced all gradients, and else 1."""
    total = evidence.profile.total
    trained = total.param_bytes * total.trainable_params / (total.params or 1)
    model = max(total.children, key=lambda node: node.trainable_params, default=total)
    rows = (row for row in evidence.profile.collectives if row.name == "all_reduce")
    sent = sum(row.bytes for row in rows if row.phase == "backward")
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
            cause = f", {part} of it {where(module)}. "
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
