"""The fitted parameters that say how well kernels and collectives use a card."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from flopsx.hardware.cards import listing_of
from flopsx.result.hardware import Hardware

AVERAGE = "average"
_FLASH, _PCIE = "A100 SXM 80GB", "L40S"  # the cards that were measured with these
_FASTEST_PCIE = 64e9
_USUAL_PROCESSORS = 128


class Traits(NamedTuple):
    """A share is a fraction of the card's listed peak, bandwidth or link. A latency is in seconds.

    A prologue is the cost of starting a tile, as a number of elements along the dimension that the
    tile loops over. `softmax` is the cost of a score's exponential, as an addition to the head
    size. `blend` is the exponent of the norm that joins a product's arithmetic and traffic: 1 adds
    them, and a large one takes the longer. With N GPUs of experts, the busiest gets N to the power
    of `skew` times the mean number of tokens. A message of `ramp` bytes reaches half of the link's
    rate. Each doubling of a group beyond two GPUs divides that rate by `crowding`.
    """

    latency: float
    product_share: float
    product_bandwidth: float
    product_prologue: float
    blend: float
    float8_share: float
    attention_latency: float
    attention_share: float
    attention_bandwidth: float
    attention_prologue: float
    decode_prologue: float
    split_latency: float
    softmax: float
    expert_latency: float
    expert_share: float
    expert_bandwidth: float
    expert_tile: float
    skew: float
    link_latency: float
    hop_latency: float
    link_share: float
    ramp: float
    crowding: float


class Card(NamedTuple):
    """`flash` has the traits of FlashAttention-2, which is not the fastest on newer cards."""

    processors: int
    traits: Traits
    flash: Traits


@cache
def fitted(name: str) -> Traits:
    table = json.loads(files("flopsx.hardware").joinpath("traits.json").read_bytes())
    return Traits(**table["cards"][name])


def card_of(hardware: Hardware, traits: Traits | None = None) -> Card:
    """Gives a card the traits of the measured card that it is most like, or the given ones."""
    listing = listing_of(hardware) or {}
    like = listing.get("like")
    own = traits or fitted(like or AVERAGE)
    flash = own._replace(
        attention_share=hardware.attention_share or fitted(_FLASH).attention_share,
        attention_prologue=fitted(_FLASH).attention_prologue,
        softmax=fitted(_FLASH).softmax,
    )
    if traits is None and like is None:
        own = flash._replace(product_share=hardware.product_share or own.product_share)
    if traits is None and not _has_links_of(hardware, like):
        # How PCIe scales depends on the machine, so only the measured card keeps its crowding.
        links = fitted(_PCIE if (hardware.link or 0) <= _FASTEST_PCIE else AVERAGE)
        own = own._replace(link_share=links.link_share, ramp=links.ramp, crowding=1.0)
    return Card(listing.get("processors", _USUAL_PROCESSORS), own, flash)


def _has_links_of(hardware: Hardware, like: str | None) -> bool:
    listing = listing_of(hardware)
    if not (listing and like and hardware.link == listing["link"]["gb_per_second"] * 1e9):
        return False
    return bool(listing["name"] == like or (hardware.link or 0) > _FASTEST_PCIE)
