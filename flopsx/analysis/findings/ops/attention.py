"""Finds attention that runs as separate matrix multiplications and a softmax."""

from collections.abc import Iterator, Sequence

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import BATCHED_PRODUCTS, matrix_sizes, seconds_of, slowest
from flopsx.result.grouping import grouped
from flopsx.result.op import Op

_LEAST_SHARE = 0.2
# scaled_dot_product_attention calls this op when it cannot use a fused implementation.
_FALLBACK = "aten::_safe_softmax"
_ON_SCORES = ("masked_fill", "where", "mul", "div", "add")


def unfused_ops(evidence: Evidence, ops: Sequence[Op]) -> list[Op]:
    """Returns the ops of unfused attention, or none if they take too little time to report."""
    by_module = grouped(ops, lambda op: op.module).values()
    found = [op for group in by_module for op in _on_scores(group)]
    return found if seconds_of(found) >= _LEAST_SHARE * evidence.wall else []


def _on_scores(ops: Sequence[Op]) -> list[Op]:
    softmax = next((op for op in ops if op.name in ("aten::_softmax", _FALLBACK)), None)
    if softmax is None:
        return []
    batched = [op for op in ops if op.name in BATCHED_PRODUCTS]
    sizes = list(filter(None, (matrix_sizes(op) for op in batched if op.phase != "backward")))
    # In attention, the result of one matrix multiplication is the first operand of another.
    if not {(rows, columns) for rows, _, columns in sizes} & {each[:2] for each in sizes}:
        return []
    # The same ops also work on queries and keys, which are smaller.
    least = (softmax.bytes or 0) / (softmax.calls or 1) / 4
    large = (op for op in ops if (op.bytes or 0) >= least * op.calls)
    return batched + [op for op in large if _works_on_scores(op)]


def unfused(evidence: Evidence, ops: Sequence[Op]) -> Iterator[Finding]:
    if not ops:
        return
    kind = evidence.type_of(ops)
    names = {op.name for op in ops}
    if _FALLBACK not in names:
        remedy = "Use scaled_dot_product_attention, which does not store the scores."
        if kind == "MultiheadAttention":
            remedy = "Pass need_weights=False, so that it need not store the scores."
    elif "aten::bernoulli_" in names and ops[0].device == "cpu":
        remedy = "On a CPU, scaled_dot_product_attention is fused only with dropout_p=0."
    else:
        remedy = (
            "scaled_dot_product_attention found no fused kernel: see whether its mask, dtype or "
            "shapes rule them out."
        )
    module, places = evidence.locate(ops)
    # A fused kernel still has to multiply the matrices.
    passes = [op for op in ops if op.name not in BATCHED_PRODUCTS]
    main, seconds = slowest(passes or ops, lambda op: op.name)[0].name, seconds_of(passes)
    text = (
        f"Unfused attention spends {evidence.describe_time(seconds)} on passes over its scores, "
        f"such as {main}, {places}. {remedy}"
    )
    found = Finding("attention", evidence.share(seconds), text, module, main, type=kind)
    yield found.at(evidence.line_of(passes))


def _works_on_scores(op: Op) -> bool:
    name = op.name.removeprefix("aten::").removesuffix("_")
    return op.family in ("softmax", "dropout") or name in _ON_SCORES
