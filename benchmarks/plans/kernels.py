"""Reads measured kernels, and predicts each as the ops that a profile would have for it."""

import csv
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flopsx
from flopsx.analysis.prediction.links import collective_seconds
from flopsx.analysis.prediction.op_times import OpTimeModel
from flopsx.analysis.roofline import Roofline
from flopsx.hardware.traits import Card, Traits, card_of
from flopsx.planning.techniques.quantization import CASTING_BYTES
from flopsx.result.op import Op, Shapes
from flopsx.result.parts.plan import Layout
from flopsx.result.ranks import Collective

Row = dict[str, Any]
_ATTENTION = "aten::_scaled_dot_product_flash_attention"


class Sample(NamedTuple):
    """`is_fitted` is the same for a shape on every card, so no held-out shape is seen in a fit."""

    kind: str
    card: str
    is_fitted: bool
    seconds: float
    work: Sequence[Op] | Collective
    ep: int = 1
    is_flash: bool = False


def read(path: Path) -> Iterator[Row]:
    def number(text: str) -> Any:
        try:
            return int(text) if text.isdigit() else float(text)
        except ValueError:
            return text or None

    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: number(text) for key, text in row.items()}


def samples(folder: Path) -> list[Sample]:
    found = []
    for name, make in _FILES.items():
        for row in read(folder / "kernels" / f"{name}.csv"):
            shape = [each for key, each in row.items() if type(each) is int and key != "year"]
            is_fitted = zlib.crc32(repr(shape).encode()) % 4 < 2
            if made := make(row):
                found.append(Sample(made[0], row["card"], is_fitted, row["seconds"], *made[1:]))
    return found


def predicted(sample: Sample, traits: Traits | None = None) -> float:
    """Uses the card's own traits, unless others are given."""
    roofline, card = _card(sample.card, traits)
    if isinstance(sample.work, Collective):
        return collective_seconds(sample.work, 1, roofline.peaks, card.traits)
    model = OpTimeModel(roofline, card, True, Layout(ep=sample.ep), sample.is_flash)
    return sum(map(model.seconds, sample.work))


@cache
def _card(name: str, traits: Traits | None) -> tuple[Roofline, Card]:
    roofline = _roofline(name)
    return roofline, card_of(roofline.peaks, traits)


@cache
def _roofline(card: str) -> Roofline:
    profile = flopsx.measure(torch.nn.ReLU(), torch.empty(1, device="meta"))
    return Roofline(profile.with_peaks(card))


def _op(name: str, family: str, moved: float, macs: int = 0, shapes: Shapes | None = None) -> Op:
    counts = (1, macs, 2 * macs, int(moved))
    return Op(
        name, "", "forward", "bfloat16", "meta", shapes, "upper bound", *counts, family=family
    )


def _copy(moved: float) -> Op:
    return _op("aten::copy_", "copy", moved)


def _product(row: Row) -> Any:
    m, n, k = row["m"], row["n"], row["k"]
    op = _op("aten::mm", "product", 2 * (m * k + k * n + m * n), m * n * k, ((m, k), (k, n)))
    if row["dtype"] == "bfloat16":
        return "product", [op]
    op = op._replace(dtype="float8_e4m3fn", bytes=m * k + k * n + 2 * m * n)
    return "float8 product", [_copy(CASTING_BYTES * m * k), op]  # the input is quantized first


def _attention(row: Row, is_backward: bool = False) -> Op:
    batch, heads, key_heads = row["batch"], row["heads"], row["kv_heads"]
    queries, keys, size = row["q_len"], row["kv_len"], row["head_dim"]
    value_size, window = row.get("value_dim", size), min(row["window"] or keys, keys)
    pairs = window * (window + 1) // 2 + (queries - window) * window
    if queries == 1:
        pairs = keys = window  # the cache holds no more
    moved = 2 * batch * (size + value_size) * (heads * queries + key_heads * keys)
    each = batch * heads * (size + value_size) * (1 + is_backward)
    shapes = [(heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size)]
    return _op(
        _ATTENTION + "_backward" * is_backward,
        "attention",
        moved * (1 + is_backward),
        each * queries * keys,
        tuple((batch, *shape) for shape in shapes),
    )._replace(masked_macs=each * (queries * keys - pairs) * row.get("causal", 1))


def _serving(kind: str) -> Callable[[Row], Any]:
    def make(row: Row) -> Any:
        update = _copy(8 * row["batch"] * row["q_len"] * row["kv_heads"] * row["head_dim"])
        return kind, [update, _attention(row)]

    return make


def _training(row: Row) -> Any:
    if row["backend"] == "torch_math":
        return None  # that is a sequence of plain ops, and no kernel
    return "training", [_attention(row, row["pass"] == "backward")], 1, "flash" in row["backend"]


def _experts(row: Row) -> Any:
    hidden, inner = row["hidden"], row["intermediate"] // row["tp"]
    pairs, experts = row["tokens"] * row["top_k"], row["experts"] // row["ep"]
    rows = max(1, pairs // row["ep"])
    work = [_copy(6 * pairs * inner), _copy(2 * hidden * (pairs + row["tokens"]))]  # gate and sum
    for inputs, outputs in ((hidden, 2 * inner), (inner, hidden)):
        moved = 2 * (min(experts, rows) * inputs * outputs + rows * (inputs + outputs))
        shapes = ((rows, inputs), (experts, inputs, outputs))
        work.append(_op("aten::_grouped_mm", "product", moved, rows * inputs * outputs, shapes))
    return "experts", work, 1 if row["routing"] == "balanced" else row["ep"]


def _collective(row: Row) -> Any:
    sizes = (row["gpus"], 1, row["bytes"])
    return "collective", Collective(row["op"], None, "forward", *sizes, None, None)


_FILES: dict[str, Callable[[Row], Any]] = {
    "gemm": _product,
    "attention-prefill": _serving("prefill"),
    "attention-decode": _serving("decode"),
    "attention-training": _training,
    "moe": _experts,
    "nccl": _collective,
}
