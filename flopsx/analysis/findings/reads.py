"""Finds code that reads many values of tensors one at a time."""

from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import module_of
from flopsx.result.grouping import grouped
from flopsx.result.parts.lines import Line, by_line, describe_line

_ITEM = "aten::_local_scalar_dense"
_LEAST_SHARE = 0.15
_LEAST_READS = 32  # in each call of a module, or in each step outside one
_LEAST_OF_CALLS = 0.25  # of the op calls in the same module
_REMEDY = "Read them all at once with tolist(), or keep them in a tensor."


def value_reads(evidence: Evidence) -> Iterator[Finding]:
    """The reads are cheap ops, so the time at stake is that of the code around them."""
    profile = evidence.profile
    items = [op for op in profile.ops if op.name == _ITEM and op.phase != "optimizer"]
    for kind, ops in grouped(items, lambda op: evidence.types.get(op.module)).items():
        names, reads = {op.module for op in ops}, sum(op.calls for op in ops)
        lines = by_line(x for x in profile.lines or () if x.module in names and not x.in_loader)
        line = max((each for each in lines if each.syncs), key=_syncs, default=None)
        if kind is None:  # outside the modules, only lines tell the reads from other code
            reads, calls = line.syncs if line else 0, evidence.steps
            seconds = _seconds_around(line, lines) if line else 0.0
        else:
            nodes = [profile[name] for name in names if name is not None]
            others = (op for name in names for op in evidence.ops_in[name] if op.phase == "forward")
            if reads < _LEAST_OF_CALLS * sum(op.calls for op in others):
                continue
            calls = sum(node.calls for node in nodes)
            seconds = sum(map(evidence.roofline.host_seconds, nodes))
        if reads >= _LEAST_READS * max(1, calls) and seconds >= _LEAST_SHARE * evidence.wall:
            module = module_of(ops)
            text = (
                f"Reading {reads / evidence.steps:,.0f} values{evidence.a_step} one at a time, as "
                f"item() does, takes {evidence.describe_time(seconds)} "
                f"{evidence.where(module, True)}{describe_line(line)}. {_REMEDY}"
            )
            yield Finding("host", evidence.share(seconds), text, module, _ITEM, type=kind).at(line)


def _syncs(line: Line) -> int:
    return line.syncs


def _seconds_around(line: Line, lines: list[Line]) -> float:
    """A loop's other lines are near that of its read."""
    near = (x for x in lines if x.file == line.file and abs(x.line - line.line) <= 3)
    return sum(each.seconds for each in near if each.function == line.function)
