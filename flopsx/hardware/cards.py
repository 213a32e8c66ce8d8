"""Finds a device in the table of cards, and reads the figures that the user gives."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from flopsx.result.hardware import Hardware
from flopsx.result.profile import ProfileData

Given = str | Mapping[str, float]

_DTYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4", "int8")
_KEYS = (*_DTYPES, "bandwidth", "memory", "link", "network")
_ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
    "fp4": "float4",
}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15, "mi": 2**20, "gi": 2**30}
_RATE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?) *([mg]i|[kmgtp]?)(?:flop/?s|b/s|b)?")
# A rate below this was meant in TFLOP/s or GB/s.
_LOWEST_RATE = 1e6
_HIGHEST_RATE = 1e30
_LISTED = "listed for "


def hardware_of(profile: ProfileData) -> Hardware | None:
    """The hardware that the profile was given, or else that of the card that it ran on."""
    given = profile.hardware
    if given is None:
        card = _reported(profile.environment.device_name)
        return _listed(card) if card else None
    # Early files of format 1 name a card, but have only its peaks.
    name = given.source.partition(_LISTED)[2] if given.link is None else None
    card = next((each for each in _table()["cards"] if each["name"] == name), None)
    return _with_peaks_of(given, _listed(card)) if card else given


def override(known: Hardware | None, given: Given, has_queue: bool = True) -> Hardware:
    """A card's name replaces all the known figures, and rates replace those that they name."""
    card, rates = _read(given)
    known = _listed(card) if card else known
    if known and not rates:
        return known
    source = f"{', '.join(rates)} as given" + (f", the rest {known.source}" if known else "")
    known = known or Hardware("", (), None, has_queue=has_queue)
    flops = {key: rate for key, rate in rates.items() if key in _DTYPES}
    return replace(
        known,
        source=source,
        flops=tuple((dict(known.flops) | flops).items()),
        bandwidth=rates.get("bandwidth", known.bandwidth),
        memory_bytes=int(rates["memory"]) if "memory" in rates else known.memory_bytes,
        link=rates.get("link", known.link),
        network=rates.get("network", known.network),
        # Measured rates would hide the peaks that were given.
        curves=() if flops or "bandwidth" in rates else known.curves,
    )


def with_listed_links(measured: Hardware, device_name: str | None) -> Hardware:
    """Adds the card's listed links, which cannot be measured on one device."""
    if not (card := _reported(device_name)):
        return measured
    return replace(
        _with_peaks_of(measured, _listed(card)),
        memory_bytes=measured.memory_bytes,
        launch_seconds=measured.launch_seconds,
        curves=measured.curves,
    )


def _with_peaks_of(peaks: Hardware, rest: Hardware) -> Hardware:
    return replace(rest, source=peaks.source, flops=peaks.flops, bandwidth=peaks.bandwidth)


def name_of(peaks: Hardware) -> str:
    """The name of the device, for use in a sentence."""
    found = re.search(rf"(?:{_LISTED}|measured on )(.*?)(?:, threads: \d+)?$", peaks.source)
    return found[1] if found else "the given device"


def listing_of(hardware: Hardware) -> Any:
    """The entry of the table of cards that the hardware's figures come from, or None."""
    name = name_of(hardware)
    return next((each for each in _table()["cards"] if each["name"] == name), _reported(name))


@cache
def _table() -> Any:
    return json.loads(files("flopsx.hardware").joinpath("cards.json").read_text("utf-8"))


def _listed(card: Mapping[str, Any]) -> Hardware:
    memory, link, network = card["memory"], card["link"], card.get("network")
    return Hardware(
        source=_LISTED + card["name"],
        flops=tuple((dtype, rate * 1e12) for dtype, rate in card["tflops"].items()),
        bandwidth=card["gb_per_second"] and card["gb_per_second"] * 1e9,
        memory_bytes=int(memory["gib"] * 2**30 * (15 / 16 if memory.get("ecc") else 1)),
        link=link["gb_per_second"] * 1e9,
        network=network and network["gb_per_second"] * 1e9,
        node_size=link.get("node_size", 8),
        is_mesh=link.get("mesh", False),
        product_share=card.get("products", {}).get("share"),
        attention_share=card.get("attention", {}).get("share"),
    )


def _read(given: Given) -> tuple[Any, dict[str, float]]:
    """Parses "H100,memory=40GiB" or a mapping into a card, or None, and the given rates."""
    if not isinstance(given, str | Mapping):
        raise TypeError(f"peaks must be a string or a mapping, not {type(given).__name__}")
    card = None
    pairs: list[tuple[object, object]]
    if isinstance(given, str):
        parts = given.split(",")
        card = None if "=" in parts[0] else _named_card(parts.pop(0))
        pairs = [part.partition("=")[::2] for part in parts]
    else:
        pairs = list(given.items())
    rates = {_key(key): _rate(key, value) for key, value in pairs}
    if not (card or rates):
        raise ValueError("no peak was given")
    return card, rates


def _reported(name: str | None) -> Any:
    plain = _plain(name or "")
    return next((c for c in _table()["cards"] if plain in map(_plain, c["reported_as"])), None)


def _named_card(name: str) -> Any:
    cards, words = _table()["cards"], [_plain(word) for word in name.split()]
    partly = []
    for card in cards:
        names = [_plain(each) for each in (card["name"], *card["reported_as"])]
        if _plain(name) in names:
            return card
        is_another = _plain(name) in map(_plain, card.get("is_not", ()))
        if not is_another and any(all(word in each for word in words) for each in names):
            partly.append(card)
    if len(partly) == 1:
        return partly[0]
    if partly and any(words):
        choices = ", ".join(card["name"] for card in partly)
        raise ValueError(f"{name!r} is part of several cards' names. Give one of: {choices}")
    raise ValueError(
        f'no card is named {name!r}. Give "measure", rates such as '
        f'"bf16=989T,bandwidth=3.35T,memory=80GiB", or one of: '
        f"{', '.join(card['name'] for card in cards)}"
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|amd|instinct|radeon|[\s_-]", "", name.lower())


def _key(key: object) -> str:
    name = str(key).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in _KEYS:
        raise ValueError(f"a peak is one of {', '.join(_KEYS)}, not {key!r}")
    return name


def _rate(key: object, value: object) -> float:
    match = _RATE.fullmatch(str(value).strip().lower())
    rate = float(match[1]) * _PREFIXES[match[2]] if match else 0
    if _LOWEST_RATE <= rate < _HIGHEST_RATE:
        return rate
    if _key(key) == "memory":
        raise ValueError(f"the memory must be in bytes, such as 80GiB or 24e9, not {value!r}")
    raise ValueError(
        f"the peak for {key} must be in FLOP/s or bytes/s, such as 989T or 989e12, not {value!r}"
    )
