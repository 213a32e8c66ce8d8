"""Seeded random models: shared, recursive and scripted parts, and parts made in forward."""

import collections
import random
import sys

import pytest
import torch
from torch import nn

import flopsx
from flopsx.capture.native import native
from tests.capture.internals import context_of
from tests.helpers import HAS_TORCHSCRIPT, PHASES, assert_consistent

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
PRODUCT = 2 * 4 * 4


class Part(nn.Module):
    def __init__(self, parts, style):
        super().__init__()
        self.parts, self.style = nn.ModuleList(parts), style

    def forward(self, x, rng, totals, again=2):
        for part in rng.sample(list(self.parts), len(self.parts)):
            if isinstance(part, Part):
                x = part(x, rng, totals)
            else:
                totals["products"] += 1
                x = part(x)
        if self.style == "recursive" and again:
            return self(x, rng, totals, again - 1)
        if self.style == "region":
            with flopsx.region(rng.choice("ab")):
                return x.tanh()
        return nn.Sequential(nn.Dropout(0.1), nn.Tanh())(x) if self.style == "inline" else x


def random_model(rng, made, depth=3):
    if made and rng.random() < 0.25:
        return rng.choice(made)
    if depth == 0 or (depth < 3 and rng.random() < 0.3):
        part = nn.Linear(4, 4)
        made.append(torch.jit.script(part) if rng.random() < 0.15 and HAS_TORCHSCRIPT else part)
    else:
        parts = [random_model(rng, made, depth - 1) for _ in range(rng.randint(1, 3))]
        made.append(Part(parts, rng.choice(["plain", "recursive", "region", "inline"])))
    return made[-1]


def train(model, seed):
    torch.manual_seed(seed)
    rng, totals = random.Random(seed), collections.Counter()
    x = torch.randn(2, 4, requires_grad=True)
    outputs = [model(x, rng, totals) for _ in range(4)]
    gradients = torch.autograd.grad(sum(outputs).sum(), [x, *model.parameters()])
    return [*outputs, *gradients], totals["products"]


@pytest.mark.parametrize("seed", range(40))
def test_totals_are_the_sums_of_the_ops_and_results_are_identical(seed):
    model = random_model(random.Random(seed), [])
    for _ in range(2):  # TorchScript optimizes after its first calls
        expected, products = train(model, seed)
    with flopsx.profile(model if seed % 2 else None) as profiler:
        results, _ = train(model, seed)
    assert all(map(torch.equal, results, expected))

    profile = profiler.result()
    assert_consistent(profile)
    assert profile[""].forward.macs == products * PRODUCT
    assert profile[""].backward.macs == 2 * products * PRODUCT
    assert profile[""].params == sum(each.numel() for each in model.parameters())
    for node in profile.modules:
        for phase in PHASES:
            ops = [op for op in profile.ops if (op.module, op.phase) == (node.name, phase)]
            own = getattr(node.own, phase)
            assert (own.flops, own.bytes) == tuple(
                sum(getattr(op, name) for op in ops) for name in ("flops", "bytes")
            )
        if node.type == "Linear":
            assert node.forward.macs == node.calls * PRODUCT


class Relay(nn.Linear):
    def forward(self, x, route):
        with flopsx.region("ab"[len(route) % 2]):
            x = super().forward(x)
            return route[0](x, route[1:]) if route else x


def test_modules_that_call_each_other_in_any_order_stop_adding_contexts():
    model, rng, x = nn.ModuleList(Relay(4, 4) for _ in range(6)), random.Random(0), torch.ones(2, 4)
    calls, sizes = collections.Counter(), []
    with flopsx.profile(model) as profiler, torch.no_grad():
        for _ in range(3):
            for _ in range(1500):
                route = rng.choices(list(model), k=12)
                calls.update(route)
                route[0](x, route[1:])
            scopes, _ = native.Snapshot(context_of(profiler).recording).columns()
            sizes.append(len(scopes["id"]))
    assert sizes[2] - sizes[1] < 20, sizes
    profile = profiler.result()
    assert [node.forward.macs for node in profile[""].children] == [
        calls[each] * PRODUCT for each in model
    ]
    assert profile["b"].forward.macs == 4500 * 12 * PRODUCT


def lines_run(function):
    count = [0]
    sys.settrace(trace := lambda *_: count.append(count.pop() + 1) or trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count[0]


class Inline(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = nn.ReLU()(layer(x))
        return x


def many_models(size):
    return [nn.Linear(4, 4) for _ in range(size)]


def one_shared_part(size):
    shared = nn.Sequential(nn.Tanh())
    return [nn.Sequential(*(nn.Sequential(shared, nn.Linear(4, 4)) for _ in range(size)))]


@pytest.mark.parametrize(
    "make", [many_models, one_shared_part, lambda n: [Inline(*many_models(n))]]
)
def test_the_work_is_linear_in_modules_and_models(make):
    def lines(size):
        models, x = make(size), torch.ones(2, 4)

        def run():
            with flopsx.profile() as profiler:
                for model in models:
                    model(x)
            profiler.result()

        return lines_run(run)

    lines(1)
    assert lines(400) < 4.4 * lines(100)
