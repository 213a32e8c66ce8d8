"""Fits the traits of the measured cards to half of the shapes, and writes traits.json."""

import argparse
import json
import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.plans.kernels import Sample, predicted, samples
from flopsx.hardware.traits import AVERAGE, Traits, fitted

CARDS = ("A100 SXM 80GB", "H100 SXM", "B200", "L40S")
SHORT_PRODUCT = 20e-6
_TILED_ATTENTION = {
    "attention_share": (0.1, 1),
    "attention_prologue": (1, 2000),
    "softmax": (1, 256),
}
# The kinds of kernel, and the traits that they settle, each with its bounds. Later kinds use the
# earlier ones' traits.
_GROUPS = {
    ("product",): {
        "latency": (1e-6, 1e-5),
        "product_share": (0.3, 1),
        "product_bandwidth": (0.3, 1),
        "product_prologue": (1, 1000),
        "blend": (1, 8),
    },
    ("float8 product",): {"float8_share": (0.3, 1)},
    ("prefill", "decode", "training"): {
        "attention_latency": (1e-6, 3e-5),
        **_TILED_ATTENTION,
        "attention_bandwidth": (0.3, 1),
        "decode_prologue": (1, 2000),
        "split_latency": (1e-7, 3e-5),
    },
    ("experts",): {
        "expert_latency": (1e-6, 5e-5),
        "expert_share": (0.1, 1),
        "expert_bandwidth": (0.3, 1),
        "expert_tile": (16, 512),
        "skew": (0.01, 1),
    },
    ("collective",): {
        "link_latency": (1e-6, 3e-5),
        "hop_latency": (1e-7, 1e-5),
        "link_share": (0.3, 1),
        "ramp": (1e3, 1e8),
        "crowding": (0.5, 10),
    },
}


def fit(measured: Sequence[Sample]) -> Traits:
    bounds = {name: each for group in _GROUPS.values() for name, each in group.items()}
    traits = Traits(**{name: math.sqrt(low * high) for name, (low, high) in bounds.items()})
    for kinds, group in _GROUPS.items():
        chosen = [each for each in measured if each.kind in kinds and not each.is_flash]
        traits = _fitted_to(chosen, traits, group) if chosen else traits
    return traits


def _fitted_to(
    chosen: Sequence[Sample], traits: Traits, group: dict[str, tuple[float, float]]
) -> Traits:
    def changed(logs: np.ndarray) -> Traits:
        return traits._replace(**dict(zip(group, np.exp(logs).tolist(), strict=True)))

    def errors(logs: np.ndarray) -> np.ndarray:
        tried = changed(logs)
        return weights * np.log([predicted(each, tried) / each.seconds for each in chosen])

    # A short product's operands stay in the cache when it is repeated, which a model's do not.
    is_short = [each.kind == "product" and each.seconds < SHORT_PRODUCT for each in chosen]
    weights, limits = np.where(is_short, 0.25, 1), np.log(list(group.values())).T
    found = least_squares(
        errors, limits.mean(axis=0), bounds=limits, loss="soft_l1", f_scale=0.1, ftol=1e-4
    )
    return changed(found.x)


def average(cards: Sequence[Traits]) -> Traits:
    return Traits(*np.median(cards, axis=0).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans.fit", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has kernels/")
    measured = [each for each in samples(parser.parse_args().data) if each.is_fitted]
    cards = {}
    for card in CARDS:
        cards[card] = fit([each for each in measured if each.card == card])
    for card in ("GB200", "GB300"):  # only their attention in training was measured
        chosen = [each for each in measured if each.card == card and not each.is_flash]
        cards[card] = _fitted_to(chosen, cards["B200"], _TILED_ATTENTION)
    cards[CARDS[0]] = cards[CARDS[0]]._replace(float8_share=cards[CARDS[0]].product_share)
    cards[AVERAGE] = average([cards[card] for card in CARDS])
    path = Path(str(files("flopsx.hardware").joinpath("traits.json")))
    table = json.loads(path.read_bytes())
    table["cards"] = {
        card: {name: float(f"{value:.3g}") for name, value in traits._asdict().items()}
        for card, traits in cards.items()
    }
    path.write_text(json.dumps(table, indent=2) + "\n")
    fitted.cache_clear()


if __name__ == "__main__":
    main()
