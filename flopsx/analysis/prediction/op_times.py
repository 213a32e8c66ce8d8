"""Predicts how long the device takes for the calls of one op."""

import math
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from flopsx.analysis.op_groups import MATRIX_PRODUCTS
from flopsx.analysis.prediction.benchmarks import POINTWISE, PRODUCT, benchmark_of
from flopsx.analysis.roofline import Roofline
from flopsx.result.hardware import Hardware
from flopsx.result.op import Op

# These apply to a card that was not measured. docs/planning.md gives their sources.
BANDWIDTH_SHARE = 0.8
LATENCY_SECONDS = 3e-6
_PRODUCT_SHARE = 0.8
_ATTENTION_SHARE = 0.6
_USUAL_SHAPE = 0.9  # the rate of a model's matmuls, relative to the card's best shape
_GROUPED = ("aten::_grouped_mm", "aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2")
_TILED = (*MATRIX_PRODUCTS, *_GROUPED, "aten::addbmm", "aten::_int_mm")
_TILE = 64  # matrix units work on whole tiles of the result


class UnknownPeakError(Exception):
    """A prediction needs a peak that is not known. The message is the peak's name."""


class OpTimeModel:
    def __init__(self, roofline: Roofline, hardware: Hardware, is_meta: bool) -> None:
        if not hardware.bandwidth:
            raise UnknownPeakError("bandwidth")
        self._roofline, self._is_meta = roofline, is_meta
        self._flops, self._bandwidth = roofline.peak_flops, hardware.bandwidth
        self._curves = {(each.benchmark, each.dtype): each.points for each in hardware.curves}
        self._latency = LATENCY_SECONDS if hardware.has_queue else 0.0
        self._tile = _TILE if hardware.has_queue else 1
        self.product_share = (hardware.product_share or _PRODUCT_SHARE) * _USUAL_SHAPE
        self.attention_share = hardware.attention_share or _ATTENTION_SHARE

    def seconds(self, op: Op) -> float:
        if not self._roofline.is_on_device(op):
            return 0.0
        moved = _bytes_moved(op)
        measured = self._measured(op, moved)
        return self._listed(op, moved) if measured is None else measured

    def peak_seconds(self, op: Op) -> float:
        """Returns how long the op's MACs take at the peak."""
        if not op.macs:
            return 0.0
        if not (peak := self._flops.get(precision := self._precision(op))):
            raise UnknownPeakError(precision)
        return 2 * op.macs / peak

    def _precision(self, op: Op) -> str:
        # cuDNN uses TF32 by default, which the meta device cannot show.
        is_convolution = op.dtype == "float32" and op.family == "convolution"
        if self._is_meta and is_convolution and "tf32" in self._flops:
            return "tf32"
        return self._roofline.precision(op)

    def _listed(self, op: Op, moved: float) -> float:
        if op.family == "attention" and op.macs:
            done = 1 - (op.masked_macs or 0) / op.macs
            arithmetic = self.peak_seconds(op) * done / self.attention_share
        elif op.macs:
            arithmetic = self.peak_seconds(op) * _padding(op, self._tile) / self.product_share
        else:
            arithmetic = self._roofline.plain_seconds(op, op.flops or 0)
        traffic = moved / (self._bandwidth * BANDWIDTH_SHARE)
        # Near the roofline's ridge, arithmetic and memory traffic overlap only in part.
        return op.calls * self._latency + math.hypot(arithmetic, traffic)

    def _measured(self, op: Op, moved: float) -> float | None:
        benchmark = benchmark_of(op)
        points = self._curves.get((benchmark, op.dtype or "float32"))
        if not op.macs:
            points = points or self._curves.get((POINTWISE, "float32"))
            return moved / _rate_at(points, moved / op.calls) if points and op.calls else None
        if not (points and (moved or op.family == "attention")):
            return None
        if not moved:
            return 0.0  # fused attention's recomputation is timed with its backward op
        latency = op.calls * self._latency if benchmark == PRODUCT else 0.0
        size = op.macs / moved
        # Below the first measured size, the op is memory-bound.
        rate = _rate_at(points, size) * min(1.0, size / points[0][0])
        return latency + op.macs / rate


def _rate_at(points: Sequence[tuple[float, float]], size: float) -> float:
    """Interpolates the rate between the two nearest points, with both axes logarithmic."""
    after = bisect(points, size, key=lambda point: point[0])
    if after in (0, len(points)):
        return points[0 if after == 0 else -1][1]
    (left, low), (right, high) = points[after - 1 : after + 1]
    return float(low * (high / low) ** (math.log(size / left) / math.log(right / left)))


def _padding(op: Op, tile: int) -> float:
    """Returns the factor of extra work from padding to whole tiles. Small sides are not padded."""
    if op.name not in _TILED or len(op.shapes or ()) < 2:
        return 1.0
    left, right = (op.shapes or ())[-2:]
    sides: list[float] = [*left[-2:-1], *right[-1:]]
    if routed := _routing(op):
        # Each expert's matrix is padded by itself.
        sides[0 if len(left) == 2 else 1] /= min(routed.experts, routed.tokens)
    return math.prod(math.ceil(side / tile) * tile / side for side in sides if side > tile)


class _Routing(NamedTuple):
    """The sizes of a grouped product that shares tokens out among experts."""

    tokens: int
    experts: int
    inputs: int
    outputs: int


def _routing(op: Op) -> _Routing | None:
    match (op.shapes or ())[:2] if op.name in _GROUPED else ():
        case [(tokens, inputs), (experts, _, outputs)] | [(experts, outputs, inputs), (_, tokens)]:
            return _Routing(tokens, experts, inputs, outputs) if tokens and experts else None
    return None


def _bytes_moved(op: Op) -> float:
    """Returns the op's bytes. If its offsets were not read, tokens choose experts at random."""
    routed = _routing(op)
    if not (routed and op.bytes) or (op.accuracy == "exact" and op.device != "meta"):
        return op.bytes or 0
    tokens, experts, inputs, outputs = routed
    # An exact count from the meta device was saved by a release that counted every expert.
    counted = experts if op.accuracy == "exact" else min(experts, tokens)
    chosen = experts * (1 - (1 - 1 / experts) ** tokens)
    weight, activations = inputs * outputs, tokens * (inputs + outputs)
    return op.bytes * (chosen * weight + activations) / (counted * weight + activations or 1)
