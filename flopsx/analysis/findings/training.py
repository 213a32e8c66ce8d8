"""Finds costs of training: recomputation, a slow optimizer, and unused parameters."""

from collections.abc import Iterator

from flopsx.analysis.findings.evidence import COMPILED, Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import (
    has_ops,
    heaviest,
    is_backward_op,
    macs_of,
    module_of,
    seconds_of,
    slowest,
)
from flopsx.result.parts.lines import describe_line
from flopsx.units import percent

_LEAST_RECOMPUTED = 0.02
_LEAST_OPTIMIZER = 0.25


def recompute(evidence: Evidence) -> Iterator[Finding]:
    profile, wall = evidence.profile, evidence.wall
    # The user cannot avoid what a fused backward op recomputes.
    ops = [op for op in profile.ops if op.phase == "recompute" and not is_backward_op(op)]
    macs = macs_of(ops) / (profile.total.all_phases.macs or 1)
    # The same holds for cheap ops that the compiler recomputes instead of saving their results.
    cheap = seconds_of(op for op in ops if op.family == "fused")
    if has_ops(profile) and all(op.name.startswith(COMPILED) and not op.macs for op in ops):
        return
    seconds = (profile.total.recompute.seconds or 0.0) - cheap
    share = seconds / wall if wall else macs
    if max(macs, share) >= _LEAST_RECOMPUTED:
        module = module_of(heaviest(ops)) if ops else None
        stakes = (
            [f"{macs:.0%} of the MACs"] if ops and profile.total.forward.macs is not None else []
        )
        stakes += [evidence.describe_time(seconds)] if wall else []
        text = (
            f"Recomputation takes {' and '.join(stakes)}"
            f"{f', most of all {evidence.where(module)}' if ops else ''}. "
            "If memory allows, checkpoint fewer blocks."
        )
        yield Finding("recompute", share, text, module, phase="recompute")


def optimizer(evidence: Evidence) -> Iterator[Finding]:
    cost = evidence.profile.total.optimizer
    seconds = cost.seconds or 0.0
    if cost.kernel_seconds is not None:
        seconds += cost.device_wait_seconds
    else:
        seconds -= sum(wait for key, wait in evidence.waits_in.items() if key[1] == "optimizer")
    if seconds < _LEAST_OPTIMIZER * evidence.wall:
        return
    ops = [op for op in evidence.profile.ops if op.phase == "optimizer"]
    main = next(iter(slowest(ops, lambda op: op.name)), None)
    remedy = "Its cost does not grow with the batch, so put more samples into each update"
    is_elementwise = not any(op.macs or op.family == "linalg" for op in ops)
    if ops and is_elementwise and not any(op.family in ("optimizer", "fused") for op in ops):
        remedy += ", or pass fused=True if it has that option"
    line = evidence.line_of(ops)
    text = f"The optimizer takes {evidence.describe_time(seconds)}{describe_line(line)}. {remedy}."
    module, name = (main.module, main.name) if main else (None, None)
    found = Finding("optimizer", evidence.share(seconds), text, module, name, phase="optimizer")
    yield found.at(line)


def unused(evidence: Evidence) -> Iterator[Finding]:
    profile = evidence.profile
    never = [each for each in profile.unused_parameters if not each.steps_used]
    if not (parameters := never or profile.unused_parameters):
        return
    largest = max(parameters, key=lambda parameter: parameter.size)
    size = sum(parameter.size for parameter in parameters)
    subject = f"{size:,} trainable parameters"
    if size <= (profile.total.trainable_params or 0):
        subject += f" ({percent(size / (profile.total.trainable_params or 1))} of all)"
    if never:
        text = (
            f"{subject} got no gradient in any observed step, most of all {largest.name}: "
            f"{largest.reason}. If they should learn, make them reach the loss. If not, "
            "remove or freeze them."
        )
    else:
        text = (
            f"{subject} got a gradient only in some steps, most of all {largest.name}, in "
            f"{largest.steps_used} of {largest.steps}. If that is meant, nothing needs to change, "
            "but DistributedDataParallel needs find_unused_parameters=True."
        )
    yield Finding("unused", 0.0, text, largest.name.rpartition(".")[0])
