"""Finds time that passes outside the models and the optimizer, and names its cause if known."""

import math
from collections.abc import Iterator, Sequence

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import seconds_of, slowest
from flopsx.result.metrics import device_seconds_of
from flopsx.result.op import Op
from flopsx.result.parts.lines import Located, by_line, describe_line

_LEAST_OUTSIDE = 0.2
_LEAST_GARBAGE = 0.1
_OF_GENERATE = ("prefill", "decode")
_DRAWS = ("aten::multinomial", "aten::exponential_")
_MOST_LINES, _LEAST_OF_A_LINE = 3, 0.15
_REMEDY = "Run that code less often, make it cheaper, or move it to another thread."


def garbage(evidence: Evidence) -> Iterator[Finding]:
    if (seconds := evidence.garbage_seconds) >= _LEAST_GARBAGE * evidence.wall:
        line = evidence.main_line([None], 3 * seconds)  # only a call of gc.collect() has so much
        text = (
            f"Python's garbage collection takes {evidence.describe_time(seconds)}"
            f"{describe_line(line)}. Call gc.freeze() once the model and the data are set up, "
            "and gc.collect() less often."
        )
        yield Finding("garbage collection", evidence.share(seconds), text).at(line)


def is_of_generate(evidence: Evidence, op: Op) -> bool:
    """In a job that only generates, the ops outside the model are those of generate() itself."""
    return op.module is None and bool(evidence.profile.generation) and not evidence.has_backward


def outside(evidence: Evidence, reads: Sequence[Finding]) -> Iterator[Finding]:
    """Reports the time outside the models, less waits for data or ranks and garbage collection."""
    profile, least = evidence.profile, _LEAST_OUTSIDE * evidence.wall
    if not any(node.calls for node in profile.modules):
        return
    left = _seconds_outside(evidence) - evidence.garbage_seconds - evidence.data_wait_seconds
    left -= sum(each.share for each in reads if each.module is None) * evidence.wall

    # A region may lie within a module. Those outside must fit into the total's own time.
    own = profile.total.own
    room = (own.all_phases.host_seconds or 0.0) - (own.optimizer.host_seconds or 0.0)
    waits = {
        node.name: math.inf
        if evidence.device_idle_seconds is None
        else node.all_phases.device_wait_seconds
        for node in profile.regions
    }
    stages = _OF_GENERATE if profile.generation else ()
    times = {node.name: node.own.all_phases.host_seconds or 0.0 for node in profile.regions}
    if generating := [name for name in stages if name in times]:  # one finding has both
        times[generating[-1]] = sum(map(times.pop, generating))
    for name, seconds in sorted(times.items(), key=lambda each: -each[1]):
        if seconds <= room * 1.001 and min(seconds, left, waits[name]) >= least:
            room -= seconds
            seconds = min(seconds, left)
            left -= seconds
            yield (_generate if name in stages else _region)(evidence, name, seconds)

    left -= seconds_of(op for op in evidence.ops_in.get(None, ()) if op.phase != "optimizer")
    if evidence.device_idle_seconds is not None:
        left = min(left, profile.total.own.all_phases.device_wait_seconds)
    if left >= least:
        yield _elsewhere(evidence, left, [(each.file, each.line) for each in reads])


def _region(evidence: Evidence, name: str, seconds: float) -> Finding:
    line = evidence.main_line([None], 2 * seconds)
    text = (
        f"The region {name} takes {evidence.describe_time(seconds)} outside the model"
        f"{describe_line(line)}. {_REMEDY}"
    )
    return Finding("outside", seconds / evidence.wall, text, region=name).at(line)


def _generate(evidence: Evidence, name: str, seconds: float) -> Finding:
    ops = [op for op in evidence.ops if is_of_generate(evidence, op)]
    main = slowest(ops, lambda op: op.name)
    draws = any(op.name in _DRAWS for op in ops)
    line: Located | None = evidence.main_line([None], seconds)
    if draws and 2 * seconds_of(ops) > seconds:
        line = evidence.line_of(main)
        text = (
            f"Sampling in generate() takes {evidence.describe_time(seconds)}, "
            f"most of all {main[0].name}"
            f"{describe_line(line)}. Each draw passes over the whole vocabulary, even with top_k: "
            "draw only among the topk() logits, or decode greedily if that will do."
        )
    else:
        text = (
            f"generate() itself takes {evidence.describe_time(seconds)} outside the model"
            f"{describe_line(line)}. That is its logits processors, stopping criteria and "
            "streamer: use fewer of those, or a larger batch."
        )
    return Finding("outside", seconds / evidence.wall, text, region=name).at(line)


def _elsewhere(
    evidence: Evidence, seconds: float, named: list[tuple[str | None, int | None]]
) -> Finding:
    profile, time = evidence.profile, evidence.describe_time(seconds)
    own = (each for each in profile.lines or () if each.module is None and not each.in_loader)
    lines = by_line(each for each in own if each[:2] not in named)
    lines = [each for each in lines[:_MOST_LINES] if each.seconds >= _LEAST_OF_A_LINE * seconds]
    if not lines:
        how = "with_stack=True" if profile.trace else "lines=True"
        advice = f"Profile with {how} to see" if profile.lines is None else "--by line shows"
        text = f"Code outside the model and the optimizer takes {time}. {advice} which lines."
        return Finding("outside", seconds / evidence.wall, text)
    places = (
        f"{evidence.share(min(seconds, each.seconds)):.0%}{describe_line(each)}" for each in lines
    )
    text = f"Code outside the model and the optimizer takes {time}: {', '.join(places)}. {_REMEDY}"
    return Finding("outside", seconds / evidence.wall, text).at(lines[0])


def _seconds_outside(evidence: Evidence) -> float:
    total = evidence.profile.total
    inside = sum((model.all_phases for model in total.children), total.own.optimizer)
    # While the host waits outside the model for a busy device, nothing is lost.
    seconds = evidence.steady_wall - max(
        inside.host_seconds or 0.0, device_seconds_of(inside) or 0.0
    )
    phases = ("forward", "backward", "recompute")
    return seconds - sum(evidence.waits_in[None, phase] for phase in phases)
