import re
from collections import Counter

import torch

from tests.compiled.common import caveat_kinds, own_macs
from tests.compiled.h100 import card
from tests.helpers import observe

AUTOTUNE = "max-autotune-no-cudagraphs"


def on_card(model):
    return card.to_card(model.bfloat16())


def profiled(model, run, trains=True):
    """The profile of a call of `run`, whose result is differentiated if `trains` is set."""
    with torch.set_grad_enabled(trains):
        profile = observe((lambda: run().sum().backward()) if trains else run, model)
    assert profile.uncounted == ()
    assert not caveat_kinds(profile) & {"compiled code", "compiled modules"}, profile.notes
    return profile


def products_of(profile):
    """The forward, backward and recomputed MACs of each module that has any of its own."""
    return {name: macs for name, macs in own_macs(profile).items() if any(macs)}


def training(forward):
    """The MACs of a product whose two operands both need gradients."""
    return forward, 2 * forward, 0


def attention(forward):
    """The MACs of fused attention, whose backward computes the scores again."""
    return forward, 2 * forward, forward // 2


def macs_by_kernel(profile):
    found = Counter()
    for op in profile.ops:
        found[op.name.removeprefix("inductor::")] += op.macs
    return +found


def count_templates(monkeypatch):
    """Returns the MACs of each matrix multiplication template, as its own source gives them."""
    counts = Counter()

    def launch(name, source, *args, **_):
        sizes = [re.search(rf"^    {each} = (\d+)$", source, re.MULTILINE) for each in "MNK"]
        if all(sizes):
            m, n, k = (int(each[1]) for each in sizes)
            *_, batch_y, batch_z = args  # the grid, whose first axis covers one matrix
            counts[name] += batch_y * batch_z * m * n * k

    monkeypatch.setattr(card, "launch", launch)
    return counts
