"""Computes `Profile.analysis`."""

from dataclasses import dataclass, field
from functools import cached_property

from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.ranking import findings
from flopsx.analysis.prediction.capacity import fits
from flopsx.analysis.prediction.step import Prediction, predict
from flopsx.analysis.roofline import Bound, Roofline
from flopsx.analysis.utilization import Usage, usage
from flopsx.combine.warm_up import steady_part_of
from flopsx.result.caveat import HIDDEN_WORK
from flopsx.result.hardware import Hardware
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.profile import ProfileData


@dataclass(frozen=True)
class Analysis:
    """The rates, utilization and findings of a profile. A figure that cannot be known is None.

    Rates are over wall time, and MFU and HFU are fractions. They and the findings leave out the
    extra time of a warm-up step. `is_lower_bound` says that flopsx saw work that it could not
    count, so the FLOPs and the MFU are too low. `predicted_seconds` is the
    time of one step, from its ops and the peaks alone. `fits` says whether the peak memory, with
    room for the runtime, is within the device's memory.
    """

    flops_per_second: float | None
    bytes_per_second: float | None
    mfu: float | None
    hfu: float | None
    peaks: Hardware | None
    findings: tuple[Finding, ...]
    usage: Usage = field(repr=False)
    roofline: Roofline = field(repr=False, compare=False)
    is_lower_bound: bool = False
    predicted_seconds: float | None = None
    fits: bool | None = None
    prediction: Prediction | None = field(default=None, repr=False, compare=False)
    unknown_peak: str | None = field(default=None, repr=False)
    steady: ProfileData | None = field(default=None, repr=False, compare=False)

    def bound(self, item: Node | Op) -> Bound | None:
        """Says whether "compute", "memory" or the "host" takes most of a node's or op's time."""
        roofline = self.roofline
        return roofline.op_bound(item) if isinstance(item, Op) else roofline.nodes_bound([item])


class Analyzed(ProfileData):
    """A profile together with its analysis, which is what the reports take."""

    @cached_property
    def analysis(self) -> Analysis:
        """Achieved rates, MFU and HFU, what bounds each module and op, and the findings."""
        return analyze(self)


def is_lower_bound(profile: ProfileData) -> bool:
    """Whether work ran that could not be counted, so that the FLOPs and their rates are too low."""
    return bool(profile.uncounted) or any(each.kind == HIDDEN_WORK for each in profile.caveats)


def analyze(profile: ProfileData) -> Analysis:
    roofline = Roofline(profile)
    used = usage(profile, roofline)
    prediction, unknown_peak = predict(profile, roofline)
    steady = steady_part_of(profile)
    steady_roofline = roofline if steady is profile else Roofline(steady)
    rates = used if steady is profile else usage(steady, steady_roofline)
    return Analysis(
        rates.per_second(rates.flops),
        rates.per_second(rates.bytes),
        rates.per_second(rates.model_seconds),
        rates.per_second(rates.hardware_seconds),
        roofline.peaks,
        findings(steady, steady_roofline, rates.seconds),
        used,
        roofline,
        is_lower_bound(profile),
        prediction.step.seconds if prediction else None,
        fits(profile),
        prediction,
        unknown_peak,
        steady,
    )
