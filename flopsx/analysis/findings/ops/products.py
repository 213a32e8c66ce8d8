"""Finds products (ops with MACs) that are slow for their size, too thin, or most of the run."""

from collections.abc import Iterator, Mapping, Sequence

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.remedies import for_product
from flopsx.analysis.op_groups import (
    BATCHED_PRODUCTS,
    like_ops,
    macs_of,
    matrix_sizes,
    module_of,
    seconds_of,
    slowest,
    slowest_first,
)
from flopsx.result.grouping import grouped
from flopsx.result.metrics import is_too_short_for_events
from flopsx.result.op import Op
from flopsx.units import block_pattern, percent

_MOST = 3
_LEAST_LOSS = 0.05
_LEAST_SPREAD = 0.15
_LEAST_THIN = 0.15
_LEAST_DOMINANT = 0.35
# Without peaks, a product is slow if the profile's others are so many times as fast.
_SLOWER_THAN_OTHERS = 4
_SLOWER_THAN_BEST = 1.5  # no kernel reaches a card's peak, and a usual one is below the best
_LEAST_MACS_TO_COMPARE = 0.25  # the others' MACs, as a share of the product's own
_FEW_ROWS = 8
_LEAST_WEIGHT_SIDE = 128

_Work = tuple[int, float]  # MACs, and their seconds


def products(evidence: Evidence, given: Sequence[Op]) -> Iterator[Finding]:
    ops = [op for op in given if op.macs]
    thin = list(filter(_has_few_rows, ops))
    if seconds_of(thin) >= _LEAST_THIN * evidence.wall:
        yield _few_rows(evidence, thin)
        ops = [op for op in ops if not _has_few_rows(op)]
    ops = [op for op in ops if not is_too_short_for_events(op)]
    yield from sorted(_slow(evidence, ops), key=lambda finding: -finding.share)[:_MOST]


def _has_few_rows(op: Op) -> bool:
    sizes = None if op.name in BATCHED_PRODUCTS else matrix_sizes(op)
    return sizes is not None and sizes[0] <= _FEW_ROWS and min(sizes[1:]) >= _LEAST_WEIGHT_SIDE


def _few_rows(evidence: Evidence, ops: Sequence[Op]) -> Finding:
    rows = max(sizes[0] for sizes in map(matrix_sizes, ops) if sizes)
    module, places = evidence.locate(ops)
    text = (
        f"Matrix multiplications of {'one row' if rows == 1 else f'{rows} rows or fewer'} take "
        f"{evidence.describe_time(seconds_of(ops))}, {places}. Each reads a whole weight for "
        "little arithmetic: use a larger batch, or keep the weights in fewer bits."
    )
    name = slowest(ops, lambda op: op.name)[0].name
    share = evidence.share(seconds_of(ops))
    found = Finding("batch", share, text, module, name, type=evidence.type_of(ops))
    return found.at(evidence.line_of(ops))


def _slow(evidence: Evidence, ops: Sequence[Op]) -> Iterator[Finding]:
    totals = {dtype: _work(group) for dtype, group in grouped(ops, lambda op: op.dtype).items()}
    # Groups are joined by op, dtype and remedy, and never by their times: on a busy machine, a
    # selection by time would always find some that are slow.
    alike: dict[object, list[Op]] = {}
    for group in like_ops(ops):
        if finding := _judge(evidence, group, totals, _LEAST_LOSS):
            yield finding
        else:
            key = (group[0].name, group[0].dtype, for_product(evidence, group[0]))
            alike.setdefault(key, []).extend(group)
    for group in alike.values():
        if finding := _judge(evidence, group, totals, _LEAST_SPREAD):
            yield finding._replace(kind="spread", shapes=None, phase=None)


def _work(ops: Sequence[Op]) -> _Work:
    return macs_of(ops) - sum(op.masked_macs or 0 for op in ops), seconds_of(ops)


def _at_the_others_rate(ops: Sequence[Op], totals: Mapping[str | None, _Work]) -> float:
    """Returns how long the ops would take at the mean rate of other products of their dtype."""
    dtype, (macs, seconds) = ops[0].dtype, _work(ops)
    others = [(totals[dtype][0] - macs, totals[dtype][1] - seconds)]
    if (dtype or "").endswith("float16") and "float32" in totals:
        others.append(totals["float32"])
    enough = (each for each in others if each[0] > _LEAST_MACS_TO_COMPARE * macs)
    return min((macs * time / work for work, time in enough), default=seconds)


def _judge(
    evidence: Evidence, ops: Sequence[Op], totals: Mapping[str | None, _Work], least_share: float
) -> Finding | None:
    seconds, roofline = seconds_of(ops), evidence.roofline
    if seconds < least_share * evidence.wall:
        return None
    if roofline.least_seconds(ops[0]) is not None:
        kind, measure, slower = "roofline", "its roofline", 2
        least = sum(roofline.least_seconds(op) or 0.0 for op in ops)
        best = sum(roofline.attainable_seconds(op) or 0.0 for op in ops)
    else:
        kind, measure, slower = (
            "slowest",
            "the rate of the other matrix multiplications",
            _SLOWER_THAN_OTHERS,
        )
        least, least_share = _at_the_others_rate(ops, totals), _LEAST_SPREAD
        best = least
    share = (seconds - best) / evidence.wall
    if share < least_share or max(slower * least, _SLOWER_THAN_BEST * best) >= seconds:
        return None
    worst, *others = sorted(like_ops(ops), key=seconds_of, reverse=True)
    subject = evidence.describe(worst)
    if others:
        subject = f"{ops[0].name} in {len(others) + 1:,} places, most of all {subject},"
    text = (
        f"{subject} loses {evidence.describe_time(seconds - best)}: it reaches "
        f"{percent(least / seconds)} of {measure}. {for_product(evidence, worst[0])}"
    )
    about = (module_of(worst), ops[0].name, worst[0].shapes)
    return Finding(
        kind, min(1.0, share), text, *about, type=evidence.type_of(ops), phase=worst[0].phase
    ).at(evidence.line_of(worst))


def dominant(evidence: Evidence, found: Sequence[Finding]) -> Iterator[Finding]:
    """Finds attention, or one layer, that takes most of the run and has no finding yet."""
    ops = [op for op in evidence.ops if op.macs]
    attention = [op for op in ops if op.family == "attention"]
    layers = slowest_first(ops, lambda op: op.module)
    stands_out = len(layers) > 2 and seconds_of(layers[0]) > 3 * seconds_of(layers[1])
    for group in (attention, layers[0] if stands_out else []):
        seconds = seconds_of(group)
        if seconds < _LEAST_DOMINANT * evidence.wall:
            continue
        module, places = evidence.locate(group)
        same = (each for each in found if block_pattern(each.module) == block_pattern(module))
        if sum(each.share for each in same if each.kind != "host") < _LEAST_SPREAD:
            main = max(group, key=lambda op: op.seconds or 0.0)
            macs = macs_of(group) / macs_of(ops)
            text = f"{evidence.describe_time(seconds)} and {macs:.0%} of the MACs"
            if group is attention:
                text = (
                    f"Fused attention takes {text}, {places}. It grows with the square of the "
                    "length: use shorter sequences, or a window."
                )
            else:
                text = (
                    f"The matrix multiplications {places} alone take {text}. Make that layer "
                    "smaller, or give it only the rows whose results are needed."
                )
            about = (module, main.name, main.shapes)
            line = evidence.line_of(group)
            yield Finding("slowest", evidence.share(seconds), text, *about).at(line)
        return
