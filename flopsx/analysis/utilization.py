"""Computes the achieved rates, and their share of the device's peak."""

from typing import NamedTuple

from flopsx.analysis.roofline import Roofline
from flopsx.result.grouping import sum_by_key
from flopsx.result.metrics import device_seconds_of
from flopsx.result.profile import ProfileData


class Usage(NamedTuple):
    """The totals from which the rates, the MFU and the HFU follow.

    `model_seconds` is how long the forward and backward MACs take at the peak, and
    `hardware_seconds` adds recomputation. If they are None, `why_no_mfu` says why.
    """

    seconds: float | None
    flops: int | None
    bytes: int | None
    model_seconds: float | None
    hardware_seconds: float | None
    why_no_mfu: str | None

    def per_second(self, amount: float | None) -> float | None:
        return amount / self.seconds if amount is not None and self.seconds else None


def usage(profile: ProfileData, roofline: Roofline) -> Usage:
    whole = profile.total.all_phases
    devices = max(1, profile.environment.device_count)
    seconds = profile.wall_seconds
    on_device = whole.busy_seconds or device_seconds_of(whole)
    if seconds is not None and on_device is not None:
        on_device /= devices
        if whole.busy_seconds is None and (times := profile.step_times) and times.follows_device:
            on_device = min(on_device, times.mean * profile.steps)  # streams overlap
        # Nothing waits for the device at the end of a step, so the host may have finished first.
        seconds = max(seconds, on_device)

    ops = [op for op in profile.ops if op.phase != "optimizer" and roofline.is_on_device(op)]
    unlisted = {roofline.precision(op) for op in ops if roofline.product_seconds(op) is None}

    if whole.macs is None:
        why_no_mfu = "nothing was counted"
    elif roofline.peaks is None:
        why_no_mfu = f"no peak is known for {profile.environment.device_name or 'this device'}"
    elif unlisted:
        why_no_mfu = f"no peak is known for {', '.join(sorted(unlisted))}"
    else:
        at_peak = sum_by_key(
            (op.phase, (roofline.product_seconds(op) or 0) / devices) for op in ops
        )
        model = float(at_peak["forward"] + at_peak["backward"])
        return Usage(seconds, whole.flops, whole.bytes, model, model + at_peak["recompute"], None)
    return Usage(seconds, whole.flops, whole.bytes, None, None, why_no_mfu)
