"""Divides the time of a step among its phases and its waits."""

from itertools import cycle

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.ranks import lost_by
from flopsx.analysis.prediction.step import PHASE_INDEX, SEQUENTIAL_PHASES, Prediction
from flopsx.analysis.summary import Analyzed
from flopsx.analysis.utilization import usage
from flopsx.result.cost import PHASES, Cost
from flopsx.result.grouping import sum_by_key
from flopsx.result.metrics import device_seconds_of

COMMUNICATION, DATA = "communication", "waiting for data"


def breakdown(profile: Analyzed) -> dict[str, float]:
    """Returns the seconds of each part of a mean step on a mean rank, which add up to that step.

    On a GPU the phases have the time in which it worked, and communication what no work hid.
    """
    analysis = profile.analysis
    if profile.wall_seconds is None:
        return _predicted(analysis.prediction) if analysis.prediction else {}
    steady = analysis.steady or profile
    evidence = Evidence(steady, analysis.roofline, usage(steady, analysis.roofline).seconds)
    if not (evidence.wall and profile.steps):
        return {}
    waits = sum_by_key((row.phase, lost_by(row)) for row in steady.collectives)
    parts = sum_by_key(
        (
            SEQUENTIAL_PHASES[PHASE_INDEX[phase]],
            max(0.0, _working(getattr(steady.total, phase), evidence.on_device) - waits[phase]),
        )
        for phase in PHASES
    )
    parts[COMMUNICATION] = sum(waits.values())
    left = max(0.0, evidence.wall - sum(parts.values()))
    parts[DATA] = min(left, evidence.data_wait_seconds)
    parts["GPU idle" if evidence.on_device else "other code"] = left - parts[DATA]
    # Threads and streams may overlap, so that their times add up to more than the step's.
    scale = evidence.wall / sum(parts.values()) / evidence.steps
    return {name: seconds * scale for name, seconds in parts.items()}


def _working(cost: Cost, on_device: bool) -> float:
    if not on_device:
        return cost.host_seconds or 0.0
    return cost.busy_seconds or device_seconds_of(cost) or 0.0


def _predicted(prediction: Prediction) -> dict[str, float]:
    times, is_gpu = prediction.phase_times, prediction.model.hardware.has_queue
    parts = sum_by_key(
        (phase, each.device if is_gpu else each.working)
        for phase, each in zip(cycle(SEQUENTIAL_PHASES), times)
    )
    parts[COMMUNICATION] = sum(each.estimate.seconds - each.working for each in times)
    parts["waiting for the host"] = is_gpu * sum(each.working - each.device for each in times)
    if not (whole := sum(parts.values())):
        return {}
    step, bubble = prediction.step.seconds, prediction.bubble
    scaled = {name: seconds / whole * step * (1 - bubble) for name, seconds in parts.items()}
    return scaled | {"pipeline bubbles": step * bubble}
