"""Finds time within the model that goes to slow Python code, or to the overhead of small ops."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.remedies import NOT_COMPILED, for_small_calls
from flopsx.analysis.op_groups import has_ops, module_of, seconds_of
from flopsx.result.cost import PHASES, by_phase
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.parts.lines import describe_line
from flopsx.units import block_pattern, describe_seconds, where

_LEAST_OVERHEAD = 0.4
_LEAST_IDLE = 0.25
_LEAST_PYTHON = 0.2
# This is far more than the call of a module or an op takes, even on a slow and busy host.
_SLOW_CALL_SECONDS = 300e-6
_LONG_KERNEL_SECONDS = 100e-6  # the host launches kernels of this length faster than they run
_AROUND_COMPILING = 0.05
_READS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal")
_AT_A_LINE = "Write that line with tensor ops, do its work once beforehand, or move it to a loader."
_IN_A_CLASS = (
    "Look there and in its hooks for Python loops, NumPy, I/O and waits, or for a kernel that "
    "bypasses the dispatcher."
)


class _Code(NamedTuple):
    """A module's own time outside ops, and the number of module and op calls made in that time."""

    seconds: float
    calls: int


def slow_python(evidence: Evidence) -> Iterator[Finding]:
    """Finds module classes whose own code is slow. The modules of a class share their code."""
    if not has_ops(evidence.profile):
        return
    least = _LEAST_PYTHON * evidence.wall
    for kind, members in grouped(evidence.profile.modules, lambda node: node.type).items():
        code = {node.name: _own_code(evidence, node) for node in members}
        nodes = [node for node in members if code[node.name].seconds > 0]
        # A busy machine interrupts some modules, so a single module must lose much time.
        if not _is_slow(code.values()):
            alone = (node for node in nodes if code[node.name].seconds >= least)
            nodes = [node for node in alone if _is_slow([code[node.name]])]
        lost = {
            node.name: min(code[node.name].seconds, evidence.roofline.host_seconds(node))
            for node in nodes
        }
        seconds = sum(lost.values())
        # Garbage collection runs in whichever module happens to allocate.
        if seconds - evidence.garbage_seconds >= least:
            module = _worst(nodes, lost)
            is_spread = len({block_pattern(node.name) for node in nodes}) > 1
            place = f"in {len(nodes):,} modules, most of all " * is_spread + where(module)
            line = evidence.main_line(lost, seconds)
            remedy = _AT_A_LINE if line else _IN_A_CLASS
            text = (
                f"{kind}'s own code takes {evidence.describe_time(seconds)} outside any op, {place}"
                f"{describe_line(line)}. {remedy}"
            )
            yield Finding("host", evidence.share(seconds), text, module, type=kind).at(line)


def is_from_compiling(evidence: Evidence, finding: Finding) -> bool:
    """Whether Dynamo's work around a compilation explains what looks like a module's slow code."""
    profile = evidence.profile
    seconds = profile.recompile_seconds
    if profile.run and any(finding.module == model.name for model in profile.total.children):
        seconds += _AROUND_COMPILING * profile.run.compiling
    return finding.share * evidence.wall < seconds


def _own_code(evidence: Evidence, node: Node) -> _Code:
    ops = evidence.ops_in.get(node.name, ())
    seconds = sum(cost.host_seconds or 0.0 for cost in by_phase(node.own))
    seconds -= sum(op.host_seconds or 0.0 for op in ops)
    seconds -= sum(evidence.waits_in[node.name, phase] for phase in PHASES)
    calls = node.calls + sum(child.calls for child in node.children) + sum(op.calls for op in ops)
    return _Code(seconds, calls)


def _is_slow(code: Collection[_Code]) -> bool:
    return sum(each.seconds - each.calls * _SLOW_CALL_SECONDS for each in code) > 0


def small_calls(evidence: Evidence, slow: Iterable[Finding]) -> Iterator[Finding]:
    """Finds the overhead of many small calls, apart from the classes that `slow` already names."""
    explained = {each.type for each in slow}
    nodes = [node for node in evidence.profile.modules if node.type not in explained]
    lost = {node.name: evidence.roofline.host_seconds(node) for node in nodes}
    seconds = sum(lost.values())
    least = _LEAST_OVERHEAD if evidence.device_idle_seconds is None else _LEAST_IDLE
    if seconds - evidence.garbage_seconds < least * evidence.wall:
        return
    module = _worst(nodes, lost)
    ops = [op for node in nodes for op in evidence.ops_in.get(node.name, ())]
    subject = "Waiting for the host takes" if evidence.on_device else "Python and dispatch take"
    line = evidence.main_line(lost, seconds)
    place = evidence.where(module) + describe_line(line)
    text = f"{subject} {evidence.describe_time(seconds)} within the model, most of all {place}."
    timed = ops if evidence.device_idle_seconds is None else [op for op in ops if op.kernel_seconds]
    if any(op.calls for op in timed):
        text += f" {_describe_calls(evidence, timed)}"
    reads = grouped((op for op in ops if op.name in _READS), lambda op: block_pattern(op.module))
    if evidence.on_device and reads:
        most = max(reads.values(), key=lambda group: sum(op.calls for op in group))
        text += (
            f" {most[0].name} {evidence.where(module_of(most))}"
            f"{describe_line(evidence.line_of(most))} reads a value back, as item() does, which "
            "empties the device's queue: keep the value on the device."
        )
    if max(nodes, key=lambda node: lost[node.name]).type in NOT_COMPILED:
        text += " A recurrent layer makes these calls for each position: use larger batches."
    else:
        text += f" {for_small_calls(evidence)}"
    yield Finding("host", evidence.share(seconds), text, module).at(line)


def idle_device(evidence: Evidence, found: Iterable[Finding]) -> Iterator[Finding]:
    """Finds a device that waits for the host where no module is known, as in some traces."""
    profile = evidence.profile
    if evidence.device_idle_seconds is None or any(node.calls for node in profile.modules):
        return
    explained = {each.kind for each in found}
    phases = [each for each in PHASES if each not in explained]
    waits = {phase: getattr(profile.total, phase).device_wait_seconds for phase in phases}
    for_data = evidence.data_wait_seconds if "loading" in explained else 0.0
    waits["forward"] = max(0.0, waits["forward"] - for_data)
    if (seconds := sum(waits.values())) < _LEAST_IDLE * evidence.wall:
        return
    phase = max(waits, key=waits.__getitem__)
    in_regions = {
        each.name: getattr(each.own, phase).device_wait_seconds for each in profile.regions
    }
    region = max(in_regions, key=in_regions.__getitem__, default=None)
    region = region if region and 2 * in_regions[region] > waits[phase] else None
    text = f"The GPU waits for the host {evidence.describe_time(seconds)}"
    if any(not op.name.startswith("kernel::") for op in profile.ops):
        text += f", most of all in {f'the region {region} ({phase})' if region else phase}"
    text += f". {_cause_of_waiting(evidence, seconds)}"
    yield Finding("host", evidence.share(seconds), text, region=region, phase=phase)


def _cause_of_waiting(evidence: Evidence, seconds: float) -> str:
    ops = evidence.profile.ops
    on_host = sum_by_key((op.name, op.host_seconds or 0.0) for op in ops if op.device == "cpu")
    if on_host and 2 * on_host[name := max(on_host, key=on_host.__getitem__)] > seconds:
        return f"{name} runs on the CPU meanwhile: move it to the GPU, or into a loader's workers."
    launching = [op for op in ops if op.kernel_seconds and op.family != "communication"]
    calls = sum(op.calls for op in launching)
    if seconds > calls * _SLOW_CALL_SECONDS or seconds_of(launching) > calls * _LONG_KERNEL_SECONDS:
        return "That is more than its launches explain: look for Python code, I/O and waits."
    return f"{_describe_calls(evidence, launching)} {for_small_calls(evidence)}"


def _describe_calls(evidence: Evidence, ops: Sequence[Op]) -> str:
    calls = sum(op.calls for op in ops)
    count, each = calls / evidence.steps, describe_seconds(seconds_of(ops) / calls)
    return f"It makes {count:,.0f} op calls{evidence.a_step}, of {each} on average."


def _worst(nodes: Iterable[Node], lost: dict[str, float]) -> str:
    """Returns the module, or the pattern of numbered blocks, that loses the most time."""
    places = grouped(nodes, lambda node: block_pattern(node.name) or "")
    place = max(places, key=lambda each: sum(lost[node.name] for node in places[each]))
    most = max((node.name for node in places[place]), key=lost.__getitem__)
    return most if lost[most] >= 0.9 * sum(lost[node.name] for node in places[place]) else place
