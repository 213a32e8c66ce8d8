"""Runs every search for findings, and orders the results by what to fix first."""

import math
import re
from collections.abc import Iterator

from flopsx.analysis.findings import host, outside, ranks, training
from flopsx.analysis.findings.compiling import recompiling
from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.memory import memory_findings
from flopsx.analysis.findings.ops import attention, other_ops, products
from flopsx.analysis.findings.ops.precision import precision
from flopsx.analysis.findings.reads import value_reads
from flopsx.analysis.findings.stalls import stall_finding, stalls_in, without_stalls
from flopsx.analysis.findings.steps import step_findings
from flopsx.analysis.roofline import Roofline
from flopsx.result.environment import Trace
from flopsx.result.profile import ProfileData
from flopsx.units import where

# A finding that saves no time comes after any finding with this share of the time at stake.
_LARGE_SHARE = 0.25
_SAVES_MEMORY = ("checkpoint", "logits", "optimizer state")


def findings(profile: ProfileData, roofline: Roofline, wall: float | None) -> tuple[Finding, ...]:
    stalls = stalls_in(profile)
    usual, stalled = without_stalls(profile, stalls)
    evidence = Evidence(usual, roofline if usual is profile else Roofline(usual), wall, stalled)
    found = [*training.recompute(evidence), *precision(evidence), *recompiling(evidence)]
    if evidence.wall:
        found += _about_time(evidence)
        found += products.dominant(evidence, tuple(found))
    found += [*stall_finding(profile, stalls), *step_findings(evidence)]
    if evidence.wall:
        found += host.idle_device(evidence, tuple(found))
    found += [*training.unused(evidence), *memory_findings(profile, evidence.wall)]

    if profile.trace:
        found = [_for_a_trace(each, profile.trace) for each in found]

    ran_out = any(each.kind == "out of memory" for each in found)
    never_learns = any(not each.steps_used for each in profile.unused_parameters)

    def urgency(finding: Finding) -> tuple[float, float]:
        if ran_out and finding.kind in ("out of memory", "growth", *_SAVES_MEMORY):
            return math.inf, finding.share + (finding.kind == "out of memory")
        if finding.kind in _SAVES_MEMORY:
            return min(finding.share, _LARGE_SHARE), finding.share
        if finding.kind == "recompile":  # other shares leave compiling out of the wall time
            return finding.share / max(1 - finding.share, 1e-9), 0
        if finding.kind == "unused" and never_learns:
            return _LARGE_SHARE, 1
        return finding.share, 0

    return tuple(sorted(found, key=urgency, reverse=True))


def _for_a_trace(finding: Finding, trace: Trace) -> Finding:
    text = finding.text
    if not trace.has_stacks:  # all work is then in no module, wherever it ran
        text = re.sub(rf"(, most of all|,)? {where(None)}", "", text)
    if finding.kind == "host":
        stacks = ", above all with_stack=True" * trace.has_stacks
        text += f" Some of this is the overhead of torch.profiler{stacks}."
    return finding._replace(text=text)


def _about_time(evidence: Evidence) -> Iterator[Finding]:
    reads = list(value_reads(evidence))
    slow_code = [x for x in host.slow_python(evidence) if x.type not in {y.type for y in reads}]
    small_calls = list(host.small_calls(evidence, [*reads, *slow_code]))
    yield from reads
    yield from (each for each in slow_code if not host.is_from_compiling(evidence, each))
    yield from small_calls
    ops = [op for op in evidence.ops if op.seconds]
    # On a device, the ops around slow code look host-bound for that reason alone.
    if small_calls or (slow_code and evidence.on_device):
        ops = [op for op in ops if op.module is None or evidence.roofline.op_bound(op) != "host"]
    ops = [op for op in ops if not outside.is_of_generate(evidence, op)]
    on_scores = attention.unfused_ops(evidence, ops)
    yield from attention.unfused(evidence, on_scores)
    named = set(map(id, on_scores))
    ops = [op for op in ops if id(op) not in named]
    yield from (*products.products(evidence, ops), *other_ops.other_ops(evidence, ops))
    yield from other_ops.classes_without_weights(evidence)
    yield from training.optimizer(evidence)
    yield from (*outside.garbage(evidence), *outside.outside(evidence, reads))
    yield from (*ranks.stragglers(evidence), *ranks.communication(evidence))
