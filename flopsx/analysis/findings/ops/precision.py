"""Finds matrix multiplications and convolutions that would be faster in another dtype."""

from collections.abc import Iterator

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import heaviest, macs_of, module_of, seconds_of
from flopsx.result.grouping import sum_by_key
from flopsx.result.op import Op

_LEAST_MACS = 0.02
_LEAST_TIME = 0.1
_LEAST_GAIN = 0.2


def precision(evidence: Evidence) -> Iterator[Finding]:
    products = [op for op in evidence.profile.ops if op.macs and op.phase != "optimizer"]
    macs = sum_by_key((op.dtype or "", op.macs or 0) for op in products)
    narrow = sum(n for name, n in macs.items() if name.endswith("float16") or "float8" in name)

    def report(dtype: str, setting: str, remedy: str) -> Iterator[Finding]:
        wide = [op for op in products if op.dtype == dtype]
        part = macs[dtype] / (sum(macs.values()) or 1)
        share = seconds_of(wide) / evidence.wall if evidence.wall else part
        if wide and (part >= _LEAST_MACS or share >= _LEAST_TIME):
            time = f" and {evidence.describe_time(seconds_of(wide))}" if evidence.wall else ""
            text = f"Ops in {dtype} take {part:.0%} of the MACs{time}{setting}"
            yield _about(evidence, dtype, share, text, wide, remedy)

    yield from report(
        "float64", "", "Unless that precision is needed, look for .double(), or arrays from NumPy."
    )
    if narrow >= _LEAST_MACS * sum(macs.values()):
        remedy = "Look for .float(), or code outside autocast."
        slow = list(_slow_in_16_bits(evidence)) if evidence.wall else []
        yield from slow or report("float32", " in a mixed-precision run", remedy)
    elif evidence.wall and evidence.profile.environment.device_type != "cpu":
        yield from _no_mixed_precision(evidence)


def _no_mixed_precision(evidence: Evidence) -> Iterator[Finding]:
    """Estimates what 16 bits would save. Only compute-bound float32 ops can gain."""
    roofline = evidence.roofline
    peaks = roofline.peak_flops
    dtype = "bfloat16" if "bfloat16" in peaks else "float16"
    if dtype not in peaks:
        return
    wide = [op for op in evidence.ops if op.macs and op.dtype == "float32"]
    wide = [op for op in wide if roofline.op_bound(op) == "compute"]
    gain = (
        sum(roofline.product_seconds(op) or 0.0 for op in wide) - 2 * macs_of(wide) / peaks[dtype]
    )
    if gain >= _LEAST_GAIN * evidence.wall:
        remedy = "Use torch.autocast"
        if "tf32" in peaks and not evidence.profile.environment.tf32_matmul:
            remedy += ', or TF32: torch.set_float32_matmul_precision("high")'
        text = f"Computing in {dtype} instead of float32 could save {evidence.describe_time(gain)}"
        yield _about(evidence, "precision", gain / evidence.wall, text, wide, f"{remedy}.")


def _slow_in_16_bits(evidence: Evidence) -> Iterator[Finding]:
    """Estimates what float32 would save on a device that is slow in 16 bits, as many CPUs are."""
    roofline = evidence.roofline
    if not (peak := roofline.peak_flops.get("float32")):
        return
    narrow = [op for op in evidence.ops if op.macs and (op.dtype or "").endswith("float16")]
    at_peak = sum(roofline.product_seconds(op) or 0.0 for op in narrow)
    gain = min(at_peak, seconds_of(narrow)) - 2 * macs_of(narrow) / peak
    if gain >= _LEAST_GAIN * evidence.wall:
        text = f"Computing in float32 instead of 16 bits could save {evidence.describe_time(gain)}"
        remedy = "This device's 16-bit peak is the lower one: turn autocast off, or call float()."
        yield _about(evidence, "precision", gain / evidence.wall, text, narrow, remedy)


def _about(
    evidence: Evidence, kind: str, share: float, start: str, ops: list[Op], remedy: str
) -> Finding:
    worst = heaviest(ops)
    text = f"{start}, most of all {evidence.describe(worst)}. {remedy}"
    about = (module_of(worst), worst[0].name, worst[0].shapes)
    found = Finding(kind, min(1.0, share), text, *about, phase=worst[0].phase)
    return found.at(evidence.line_of(worst))
