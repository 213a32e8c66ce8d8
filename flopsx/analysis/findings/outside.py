"""Finds time that passes outside the models and the optimizer, and names its cause if known."""

import math
from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import seconds_of
from flopsx.result.metrics import device_seconds_of

_LEAST_OUTSIDE = 0.2
_LEAST_GARBAGE = 0.1
_OF_GENERATE = ("prefill", "decode")


def garbage(evidence: Evidence) -> Iterator[Finding]:
    if (seconds := evidence.garbage_seconds) >= _LEAST_GARBAGE * evidence.wall:
        text = (
            f"Python's garbage collection takes {evidence.time(seconds)}. Call gc.freeze() once "
            "the model and the data are set up, and gc.collect() less often."
        )
        yield Finding("garbage collection", evidence.share(seconds), text)


def outside(evidence: Evidence) -> Iterator[Finding]:
    """Reports the time outside the models, less waits for data or ranks and garbage collection."""
    profile, least = evidence.profile, _LEAST_OUTSIDE * evidence.wall
    if not any(node.calls for node in profile.modules):
        return
    left = _seconds_outside(evidence) - evidence.garbage_seconds - evidence.for_data

    # A region may lie within a module. Those outside must fit into the total's own time.
    own = profile.total.own
    room = (own.all_phases.host_seconds or 0.0) - (own.optimizer.host_seconds or 0.0)
    waits = {
        node.name: math.inf if evidence.idle is None else node.all_phases.device_wait_seconds
        for node in profile.regions
    }
    times = ((node.own.all_phases.host_seconds or 0.0, node.name) for node in profile.regions)
    for seconds, name in sorted(times, reverse=True):
        if seconds <= room * 1.001 and min(seconds, left, waits[name]) >= least:
            room -= seconds
            seconds = min(seconds, left)
            left -= seconds
            text = (
                f"The region {name} takes {evidence.time(seconds)} outside the model. Shorten it, "
                "run it less often, or move it to another thread."
            )
            if profile.generation and name in _OF_GENERATE:
                text = (
                    f"generate() itself takes {evidence.time(seconds)} outside the model, in "
                    f"{name}. That is its sampling, logits processors, stopping criteria and "
                    "streamer: use fewer of those, or a larger batch."
                )
            yield Finding("outside", seconds / evidence.wall, text, region=name)

    left -= seconds_of(op for op in evidence.ops_in.get(None, ()) if op.phase != "optimizer")
    if evidence.idle is not None:
        left = min(left, profile.total.own.all_phases.device_wait_seconds)
    if left >= least:
        text = (
            f"{evidence.time(left)} passes outside the model and the optimizer, and its cause is "
            f"unknown: the program was idle, or in code of its own. Put {evidence.marker} around a "
            "suspect to time it."
        )
        yield Finding("outside", left / evidence.wall, text)


def _seconds_outside(evidence: Evidence) -> float:
    total = evidence.profile.total
    inside = sum((model.all_phases for model in total.children), total.own.optimizer)
    # While the host waits outside the model for a busy device, nothing is lost.
    seconds = evidence.wall - max(inside.host_seconds or 0.0, device_seconds_of(inside) or 0.0)
    phases = ("forward", "backward", "recompute")
    return seconds - sum(evidence.waits_in[None, phase] for phase in phases)
