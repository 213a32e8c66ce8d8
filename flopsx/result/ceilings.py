"""The most that a device can do."""

from dataclasses import dataclass
from typing import NamedTuple


class Peaks(NamedTuple):
    """Dense FLOP/s as (dtype, rate) pairs, and memory bandwidth in bytes/s, of one device."""

    source: str
    flops: tuple[tuple[str, float], ...]
    bandwidth: float | None


class MeasuredRates(NamedTuple):
    """The rates that one family of ops was measured at, as (size, rate) pairs by rising size.

    For products they are MACs a byte, and MACs a second. For the rest, bytes and bytes a second.
    """

    family: str
    dtype: str
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True, slots=True)
class Hardware:
    """What a prediction needs beside the peaks. What is None was neither listed nor measured.

    `link` is the bytes/s that a device can send to the others of its node, which has `node_size`,
    and `network` what the node can send to other nodes. In a mesh, a part of the node has only a
    part of the link. The shares are those of the peak that large products and attention reach.
    `launch_seconds` is the host's time for an op, which a device that `has_queue` works through.
    """

    memory_bytes: int | None = None
    link: float | None = None
    network: float | None = None
    node_size: int = 8
    is_mesh: bool = False
    product_share: float | None = None
    attention_share: float | None = None
    launch_seconds: float | None = None
    has_queue: bool = True
    curves: tuple[MeasuredRates, ...] = ()
