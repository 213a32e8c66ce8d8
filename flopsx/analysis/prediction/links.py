"""Predicts how long a collective takes on the links between devices."""

import math

from flopsx.analysis.prediction.op_times import UnknownPeakError
from flopsx.hardware.traits import Traits
from flopsx.result.hardware import Hardware
from flopsx.result.ranks import Collective

_NETWORK_SHARE = 0.6
_NETWORK = 50e9  # one adapter of 400 Gbit/s, assumed if the card lists no network
_NETWORK_HOP_SECONDS = 60e-6
_EXCHANGE_HOPS = 3  # an all-to-all sends to all peers at once
# In these collectives each device keeps its own part of the data, and sends only the rest.
_SPLIT = ("all_reduce", "all_gather", "reduce_scatter", "scatter", "all_to_all")


def network_rate(hardware: Hardware) -> float:
    return hardware.network or _NETWORK


def collective_seconds(row: Collective, stride: int, hardware: Hardware, traits: Traits) -> float:
    """`stride` is the difference between the ranks of neighbours in the group."""
    devices = row.group_size or 2
    is_received = row.group == "pipeline" and row.name == "recv"  # its sender has the time
    if devices < 2 or is_received or not (row.bytes and row.calls):
        return 0.0
    if not hardware.link:
        raise UnknownPeakError("link")
    is_exchange, rounds = row.name == "all_to_all", 2 if row.name == "all_reduce" else 1
    sent = rounds * row.bytes / row.calls * ((devices - 1) / devices if row.name in _SPLIT else 1)
    near = min(devices, max(1, hardware.node_size // stride))  # the group's members in one node
    nodes = math.ceil(devices / near)
    hops = _EXCHANGE_HOPS if is_exchange else rounds * (devices - 1)
    latency, transfer = traits.link_latency + hops * traits.hop_latency, 0.0
    if near > 1:
        rate = hardware.link * traits.link_share / traits.crowding ** math.log2(min(near, 8) / 2)
        rate *= (near - 1) / (hardware.node_size - 1) if hardware.is_mesh else 1
        transfer = (sent + math.sqrt(sent * traits.ramp)) / rate
    if nodes > 1:
        # A ring leaves a node through the adapters of all its members there.
        adapter = min(hardware.link, network_rate(hardware) / hardware.node_size) * _NETWORK_SHARE
        leaving = sent * (devices - near) / (devices - 1) if is_exchange else sent / near
        transfer = max(transfer, leaving / adapter)
        crossings = 2 * math.log2(nodes) if row.name == "all_reduce" else nodes - 1  # by a tree
        latency += _NETWORK_HOP_SECONDS * (1 if is_exchange else crossings)
    return row.calls * (latency + transfer)


def can_overlap(row: Collective) -> bool:
    """Whether computation can hide the collective: in DDP and FSDP, not in tensor parallelism."""
    if row.phase == "optimizer" or row.group in ("tensor", "context"):
        return False
    is_reduction = row.name in ("all_reduce", "reduce_scatter")
    return row.phase == "backward" if is_reduction else row.name == "all_gather"
