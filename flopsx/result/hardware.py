"""The peak rates and other limits of the device that a profile's work is compared with."""

from dataclasses import dataclass
from typing import NamedTuple


class MeasuredRates(NamedTuple):
    """The rates of one benchmarked op in one dtype, as (size, rate) pairs by rising size.

    For an op with MACs, the size is in MACs per byte and the rate in MACs per second. For other
    ops they are in bytes and in bytes per second.
    """

    benchmark: str
    dtype: str
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True, slots=True)
class Hardware:
    """The peaks, memory and links of one device. A figure that is None is not known.

    `source` says where the figures come from. `flops` has pairs of a dtype and its dense FLOP/s,
    and `bandwidth` is that of memory, in bytes/s. `link` is the bytes/s that a device can send to
    the other devices of its node, which has `node_size` of them, and `network` is the bytes/s that
    the node can send to other nodes. In a mesh, a part of the node has only a part of the link.
    The two shares are the fractions of the peak that large matrix products and attention reach.
    `launch_seconds` is the host's time per op. A device that `has_queue` works meanwhile.
    """

    source: str
    flops: tuple[tuple[str, float], ...]
    bandwidth: float | None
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
