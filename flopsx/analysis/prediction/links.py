"""Predicts how long a collective takes on the links between devices."""

from flopsx.analysis.prediction.op_times import UnknownPeakError
from flopsx.result.hardware import Hardware
from flopsx.result.ranks import Collective

LINK_SHARE = 0.7
_NETWORK = 50e9  # one adapter of 400 Gbit/s, assumed if the card lists no network
_HOP_SECONDS = 5e-6
# In these collectives each device keeps its own part of the data, and sends only the rest.
_SPLIT = ("all_reduce", "all_gather", "reduce_scatter", "scatter", "all_to_all")


def link_rate(hardware: Hardware, devices: int) -> float:
    """Returns the bytes/s of the slowest link in a ring of this many devices."""
    if not hardware.link:
        raise UnknownPeakError("link")
    if devices > hardware.node_size:
        return min(hardware.link, hardware.network or _NETWORK)
    if hardware.is_mesh and devices > 1:
        return hardware.link * (devices - 1) / (hardware.node_size - 1)
    return hardware.link


def collective_seconds(row: Collective, hardware: Hardware) -> float:
    devices = row.group_size or 2
    if devices < 2 or not row.bytes:
        return 0.0
    rounds = 2 if row.name == "all_reduce" else 1
    sent = row.bytes * ((devices - 1) / devices if row.name in _SPLIT else 1)
    hops = (devices - 1).bit_length()  # small messages go by a tree
    latency = row.calls * hops * _HOP_SECONDS
    return rounds * (latency + sent / (link_rate(hardware, devices) * LINK_SHARE))


def can_overlap(row: Collective) -> bool:
    """Whether computation can hide the collective: in DDP and FSDP, not in tensor parallelism."""
    is_reduction = row.name in ("all_reduce", "reduce_scatter")
    return row.phase == "backward" if is_reduction else row.name == "all_gather"
