"""Predicts how long the device takes for the calls of one op."""

import math
import re
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from flopsx.analysis.op_groups import is_backward_op, matrix_sizes
from flopsx.analysis.prediction import kernels
from flopsx.analysis.prediction.benchmarks import POINTWISE, PRODUCT, benchmark_of
from flopsx.analysis.roofline import Roofline
from flopsx.hardware.traits import Card, Traits
from flopsx.result.hardware import Hardware
from flopsx.result.op import Op
from flopsx.result.parts.plan import Layout

_GROUPED = ("aten::_grouped_mm", "aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2")
_OLDER_ATTENTION = re.compile(r"flash_attention|efficient_attention|flash_attn(?!_[34])")


class UnknownPeakError(Exception):
    """A prediction needs a peak that is not known. The message is the peak's name."""


class OpTimeModel:
    """`layout` is that of a plan, and `is_flash` says that it names FlashAttention-2."""

    def __init__(
        self,
        roofline: Roofline,
        card: Card,
        is_meta: bool,
        layout: Layout | None = None,
        is_flash: bool = False,
    ) -> None:
        hardware: Hardware | None = roofline.peaks
        if not (hardware and hardware.bandwidth):
            raise UnknownPeakError("bandwidth")
        self._roofline, self._card = roofline, card
        self._is_meta, self._is_flash = is_meta, is_flash
        self._flops, self._bandwidth = roofline.peak_flops, hardware.bandwidth
        self._curves = {(each.benchmark, each.dtype): each.points for each in hardware.curves}
        self._has_queue = hardware.has_queue
        self._latency = card.traits.latency if hardware.has_queue else 0.0
        self.imbalance: float = (layout.ep if layout else 1) ** card.traits.skew

    def seconds(self, op: Op) -> float:
        if not self._roofline.is_on_device(op):
            return 0.0
        moved = _bytes_moved(op)
        measured = self._measured(op, moved)
        return self._listed(op, moved) if measured is None else measured

    def peak_seconds(self, op: Op) -> float:
        """Returns how long the op's MACs take at the peak."""
        return 2 * op.macs / self._peak(op) if op.macs else 0.0

    def _peak(self, op: Op) -> float:
        if not (peak := self._flops.get(precision := self._precision(op))):
            raise UnknownPeakError(precision)
        return peak

    def _precision(self, op: Op) -> str:
        # cuDNN uses TF32 by default, which the meta device cannot show.
        is_convolution = op.dtype == "float32" and op.family == "convolution"
        if self._is_meta and is_convolution and "tf32" in self._flops:
            return "tf32"
        precision = self._roofline.precision(op)
        # A card without 8-bit products computes with such weights in 16 bits.
        if self._is_meta and precision == "float8" and precision not in self._flops:
            return "bfloat16" if "bfloat16" in self._flops else "float16"
        return precision

    def _listed(self, op: Op, moved: float) -> float:
        traits = self._traits(op)
        if not op.macs:
            traffic = moved / (self._bandwidth * kernels.BANDWIDTH_SHARE)
            arithmetic = self._roofline.non_matmul_seconds(op, op.flops or 0)
            return op.calls * self._latency + math.hypot(arithmetic, traffic)
        if op.family == "attention" and not op.calls:
            return 0.0  # fused attention's recomputation is timed with its backward op
        chip = kernels.Chip(self._peak(op), self._bandwidth, self._card.processors, traits)
        calls = max(1, op.calls)
        macs, moved = max(0, op.macs - (op.masked_macs or 0)) / calls, moved / calls
        if not self._has_queue:
            return calls * (kernels.dense_seconds(chip, macs, moved) - traits.latency)
        if heads := _heads(op):
            return calls * kernels.attention_seconds(chip, heads, moved, is_backward_op(op))
        if routed := _routing(op):
            tokens, experts, inputs, outputs = routed
            rows = tokens * self.imbalance
            chosen = _chosen(experts, rows)
            moved *= _elements(routed, chosen, rows) / _elements(routed, _chosen(experts, tokens))
            return calls * kernels.experts_seconds(chip, chosen, rows, inputs * outputs, moved)
        if sizes := matrix_sizes(op):
            count = max(1, round(macs / math.prod(sizes)))
            return calls * kernels.product_seconds(chip, count, *sizes, moved)
        return calls * kernels.dense_seconds(chip, macs, moved)

    def _traits(self, op: Op) -> Traits:
        traits = self._card.traits
        if op.family == "attention":
            # On the meta device, the op stands for whichever kernel torch would choose.
            is_older = self._is_flash if self._is_meta else _OLDER_ATTENTION.search(op.name)
            traits = self._card.flash if is_older else traits
            return traits._replace(product_share=traits.attention_share)
        if op.name in _GROUPED:
            return traits._replace(product_share=traits.expert_share)
        if op.macs and self._precision(op) == "float8":
            return traits._replace(product_share=traits.float8_share)
        return traits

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


def _heads(op: Op) -> kernels.Heads | None:
    if op.family != "attention" or not op.macs:
        return None
    match op.shapes or ():
        case [(batch, heads, queries, size), (_, key_heads, keys, _), (*_, value_size), *_]:
            # Torch's own op has the heads first, and a library's kernel the positions.
            if "scaled_dot_product" not in op.name:
                heads, queries, key_heads, keys = queries, heads, keys, key_heads
            visible = keys * (1 - (op.masked_macs or 0) / op.macs)
            mean_size = (size + value_size) / 2
            return kernels.Heads(batch, heads, min(heads, key_heads), queries, visible, mean_size)
    return None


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
    # An exact count from the meta device was saved by a release that counted every expert.
    counted = routed.experts if op.accuracy == "exact" else min(routed.experts, routed.tokens)
    chosen = _chosen(routed.experts, routed.tokens)
    return op.bytes * _elements(routed, chosen) / _elements(routed, counted)


def _chosen(experts: int, tokens: float) -> float:
    """Returns how many experts get a token, if each token chooses one at random."""
    return float(experts * (1 - (1 - 1 / experts) ** tokens))


def _elements(routed: _Routing, experts: float, tokens: float | None = None) -> float:
    weight, activations = routed.inputs * routed.outputs, routed.inputs + routed.outputs
    return experts * weight + (tokens or routed.tokens) * activations or 1
