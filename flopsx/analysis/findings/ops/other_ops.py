"""Finds ops without MACs that take much of the time: in one place, by op, or by module class."""

from collections.abc import Iterator, Sequence

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.remedies import for_other_ops
from flopsx.analysis.op_groups import has_ops, may_have_macs, seconds_of, slowest, slowest_first
from flopsx.result.grouping import grouped
from flopsx.result.op import Op
from flopsx.units import block_pattern, percent, plural

_MOST = 3
_LEAST_IN_ONE_PLACE = 0.1
_LEAST_SPREAD = 0.15
_LEAST_BY_CLASS_ALONE = 0.25
# An op is named in place of a class if it has this much of the class's time.
_STANDS_FOR_CLASS = 0.75


def other_ops(evidence: Evidence, given: Sequence[Op]) -> Iterator[Finding]:
    """Yields the slowest groups of ops without MACs. No op is in two findings."""
    left = [op for op in given if not may_have_macs(op) and op.family != "communication"]
    for _ in range(_MOST):
        by_op = slowest(left, lambda op: op.name)
        by_class = slowest(left, lambda op: (evidence.types.get(op.module), _if_unknown(op)))
        if seconds_of(by_op) < _STANDS_FOR_CLASS * seconds_of(by_class):
            ops = by_class
        else:
            place = slowest(by_op, lambda op: block_pattern(op.module))
            ops = place if seconds_of(place) >= 0.9 * seconds_of(by_op) else by_op
        # An op that is too small to report must not take its share away from a class that is not.
        if ops and not _finding(evidence, ops) and _finding(evidence, by_class):
            ops = by_class
        if seconds_of(ops) < _LEAST_IN_ONE_PLACE * evidence.wall:
            return
        if finding := _finding(evidence, ops):
            yield finding
        taken = set(map(id, ops))
        left = [op for op in left if id(op) not in taken]


def _if_unknown(op: Op) -> str | None:
    """An op that nothing is known of may be a product, so it joins no group of other ops."""
    return op.name if op.family is None and not op.name.startswith("aten::") else None


def _finding(evidence: Evidence, ops: Sequence[Op]) -> Finding | None:
    seconds = seconds_of(ops)
    by_name = slowest_first(ops, lambda op: op.name)
    name = by_name[0][0].name
    module, places = evidence.locate(ops)
    in_one_place = len({block_pattern(op.module) for op in ops}) == 1
    is_single = in_one_place and len(by_name) == 1
    if not is_single and seconds < _LEAST_SPREAD * evidence.wall:
        return None

    kind, share = "slowest" if in_one_place else "spread", seconds / evidence.wall
    places = f"{'' if in_one_place else ','} {places}"
    if len(by_name) > 1:
        shares = ((each[0].name, seconds_of(each) / evidence.wall) for each in by_name[:3])
        parts = (f"{name} {share:.0%}" for name, share in shares if share >= 0.005)
        text = (
            f"Ops other than matrix multiplications take {evidence.describe_time(seconds)}{places}"
        )
        text += f": {', '.join(parts)}."
    else:
        text = f"{name} takes {evidence.describe_time(seconds)}{places}."
        least = [evidence.roofline.least_seconds(op) for op in ops]
        if None not in least and (reach := sum(filter(None, least)) / seconds):
            text += f" It reaches {percent(reach)} of its roofline."
            if is_single and reach < 0.5:
                kind, share = "roofline", share * (1 - reach)
    text += f" {for_other_ops(evidence, ops)}"
    found = Finding(kind, min(1.0, share), text, module, name, type=evidence.type_of(ops))
    return found.at(evidence.line_of(slowest(ops, lambda op: block_pattern(op.module))))


def classes_without_weights(evidence: Evidence) -> Iterator[Finding]:
    """Finds slow module classes without parameters under detail="module", which has no ops."""
    if has_ops(evidence.profile):
        return
    leaves = [node for node in evidence.profile.modules if not node.params and not node.children]
    for kind, nodes in grouped(leaves, lambda node: node.type).items():
        times = [(node.all_phases.seconds or 0.0, node.name) for node in nodes]
        seconds = sum(each for each, _ in times)
        if seconds >= _LEAST_BY_CLASS_ALONE * evidence.wall:
            text = (
                f"{kind}, which has no parameters, takes {evidence.describe_time(seconds)} in "
                f'{plural(len(times), "module")}. Profile with detail="op" to see which ops '
                "those are."
            )
            name = "spread" if len(times) > 1 else "slowest"
            yield Finding(name, evidence.share(seconds), text, max(times)[1], type=kind)
