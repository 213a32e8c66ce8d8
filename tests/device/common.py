import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import assert_consistent


def layer(sim, index=0, bias=False):
    """512 MACs and 4 ms on `batch()`, or 5 ms with a bias."""
    module = nn.Linear(8, 16, bias=bias, device="meta")
    for name, parameter in module.named_parameters():
        setattr(module, name, nn.Parameter(torch.empty(parameter.shape, device=sim.device(index))))
    return module


def batch(sim, index=0, grad=False):
    return torch.empty(4, 8, device=sim.device(index), requires_grad=grad)


def ms(milliseconds):
    return pytest.approx(milliseconds / 1e3, rel=1e-9)


def observe(sim, function, model=None, **options):
    with flopsx.profile(model, **options) as profiler:
        function()
    assert sim.count("synchronizations") == 0
    profile = profiler.result()
    assert_consistent(profile)
    return profile


def events_in_a_later_step(sim, function, model=None):
    """Returns the second step's profile and its number of events, less the one that ends it."""
    with flopsx.profile(model) as profiler:
        function()
        profiler.step()
        profiler.window()
        before = sim.count("records")
        function()
        events = sim.count("records") - before
        profiler.step()
        return profiler.window(), events
