"""How long a collective takes on the links between devices."""

from flopsx.analysis.prediction.op_times import UnknownPeakError
from flopsx.result.hardware import Hardware
from flopsx.result.ranks import Collective

LINK_SHARE = 0.7
_NETWORK = 50e9  # one adapter of 400 Gbit/s, for a node of which nothing is listed
_HOP_SECONDS = 5e-6


def link_rate(hardware: Hardware, devices: int) -> float:
    """The bytes/s of the slowest part of a ring through them."""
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
    name = row.name.replace("_", "")
    rounds = 2 if "allreduce" in name else 1
    is_split = any(part in name for part in ("allreduce", "allgather", "scatter", "alltoall"))
    sent = row.bytes * ((devices - 1) / devices if is_split else 1)
    hops = (devices - 1).bit_length()  # small messages go by a tree
    latency = row.calls * hops * _HOP_SECONDS
    return rounds * (latency + sent / (link_rate(hardware, devices) * LINK_SHARE))


def can_overlap(row: Collective) -> bool:
    """As those of DDP and FSDP do. Tensor parallelism waits for its own."""
    name = row.name.replace("_", "")
    if "allreduce" in name or "reducescatter" in name:
        return row.phase == "backward"
    return "allgather" in name
