"""Work on the meta device is a plan by itself, and a dry run beside real work."""

import pytest
import torch
from torch import nn

from tests.helpers import batch, linear, observe


def dry_run():
    with torch.device("meta"):
        nn.Linear(4096, 4096)(torch.empty(100_000, 4096))


@pytest.mark.parametrize("work", ["training", "inference", "no module"])
def test_a_dry_run_is_left_out(work):
    model, x = linear(), torch.ones(64, 64)
    function, expected = {
        "training": (lambda: model(batch()).sum().backward(), 1024),
        "inference": (lambda: model(batch()), 512),
        "no module": (lambda: x @ x, 64**3),
    }[work]
    profile = observe(lambda: (dry_run(), function()))
    assert (profile.total.all_phases.macs, profile.environment.device_type) == (expected, "cpu")
    assert profile.wall_seconds > 0
    assert "dry run" in {each.kind for each in profile.caveats}
    assert not profile.analysis.is_lower_bound


def test_a_small_dry_run_is_left_out_too():
    model, x = linear(), torch.empty(1, 8, device="meta")
    assert observe(lambda: (x @ x.T, model(batch())), model).total.forward.macs == 512


def test_a_plan_stays_one_however_much_data_the_host_prepares():
    model = linear().to("meta")
    profile = observe(lambda: model(torch.randn(1000, 8)[:4].to("meta")).sum().backward(), model)
    assert (profile.total.all_phases.macs, profile.wall_seconds) == (1024, None)
    assert profile.environment.device_type == "meta"
