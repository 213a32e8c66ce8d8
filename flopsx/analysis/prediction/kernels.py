"""Predicts the time of one GPU kernel from its sizes. docs/prediction.md explains the models."""

import math
from functools import lru_cache
from typing import NamedTuple

from flopsx.hardware.traits import Traits

BANDWIDTH_SHARE = 0.85  # what pointwise kernels and reductions reach
_BACKWARD_SHARE = 0.8  # the rate of attention's backward kernel, relative to its forward kernel
_TILES = ((128, 256), (256, 128), (128, 128), (64, 128), (128, 64), (64, 64), (16, 128), (128, 16))
# A small tile waits for its operands. They come from the cache at least this much faster than from
# memory, and fast enough for the largest tile to run at the full rate.
_CACHE_SPEEDUP = 1.7
_MACS_TO_A_LOAD = 128 * 256 / (128 + 256)
_SPLITS = (1, 2, 4, 8, 16)
_TILE = 128  # attention's tiles of queries and of keys, and the head size of its share


class Chip(NamedTuple):
    """A card as one kernel sees it. `peak` is in FLOP/s, for the kernel's dtype."""

    peak: float
    bandwidth: float
    processors: int
    traits: Traits


class Heads(NamedTuple):
    """The sizes of attention. `keys` is the mean number of keys that the mask leaves to a query."""

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: float
    size: float


@lru_cache(maxsize=4096)
def product_seconds(
    chip: Chip, count: int, rows: int, inner: int, columns: int, moved: float
) -> float:
    """Each processor computes one tile of the result at a time, so the tiles run in waves.

    A library chooses the tile, and may split the inner dimension, for the shortest time.
    """
    traits, macs = chip.traits, math.inf
    load = min(_MACS_TO_A_LOAD, chip.peak * traits.product_share / chip.bandwidth / _CACHE_SPEEDUP)
    for height, width in _TILES:
        tiles = count * math.ceil(rows / height) * math.ceil(columns / width)
        work = max(height * width, load * (height + width))
        for split in _SPLITS:
            waves = math.ceil(tiles * split / chip.processors)
            macs = min(macs, waves * work * (inner / split + traits.product_prologue))
    return dense_seconds(chip, macs * chip.processors, moved)


def dense_seconds(chip: Chip, macs: float, moved: float) -> float:
    """Near the roofline's ridge, arithmetic and memory traffic overlap only in part."""
    traits = chip.traits
    arithmetic = 2 * macs / (chip.peak * traits.product_share)
    traffic = moved / (chip.bandwidth * traits.product_bandwidth)
    blended: float = (arithmetic**traits.blend + traffic**traits.blend) ** (1 / traits.blend)
    return traits.latency + blended


def experts_seconds(chip: Chip, experts: float, rows: float, weight: int, moved: float) -> float:
    """A grouped product of `rows` in all. Each of the chosen `experts` has a half-empty tile."""
    traits = chip.traits
    macs = (rows + experts * traits.expert_tile / 2) * weight
    arithmetic = 2 * macs / (chip.peak * traits.expert_share)
    traffic = moved / (chip.bandwidth * traits.expert_bandwidth)
    return traits.expert_latency + math.hypot(arithmetic, traffic)


def attention_seconds(chip: Chip, sizes: Heads, moved: float, is_backward: bool) -> float:
    """Each processor takes a tile of queries through the keys that the mask leaves to them."""
    traits, is_short = chip.traits, sizes.queries < _TILE
    heads, queries = sizes.heads, sizes.queries
    if is_short:  # the heads that share keys then share a tile
        heads, queries = sizes.key_heads, queries * heads // sizes.key_heads
    height, tiles = min(_TILE, queries), sizes.batch * heads * math.ceil(queries / _TILE)
    prologue = traits.decode_prologue * (_TILE - height) + traits.attention_prologue * height
    # Few tiles leave processors idle. A kernel for few queries splits the keys among them instead,
    # and a second kernel joins the parts.
    busy, joining = math.hypot(tiles, chip.processors / 2), 0.0
    if is_short:
        idle = chip.processors / (chip.processors + tiles)
        busy, joining = tiles, traits.split_latency * idle * sizes.keys / (sizes.keys + _TILE)
    size = _TILE * (sizes.size + traits.softmax) / (_TILE + traits.softmax)
    products = 5 / _BACKWARD_SHARE if is_backward else 2
    macs = products * size * busy * (height * sizes.keys + prologue)
    arithmetic = 2 * macs / (chip.peak * traits.attention_share)
    traffic = moved / (chip.bandwidth * traits.attention_bandwidth)
    return traits.attention_latency + joining + math.hypot(arithmetic, traffic)
