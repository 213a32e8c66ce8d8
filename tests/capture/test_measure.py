import collections
import dataclasses
import queue
import random
import threading
import types

import pytest
import torch
from torch import nn

import flopsx
from flopsx.deepspeed.profiler import get_model_profile
from tests.helpers import Calls, batch, linear, macs


def test_the_totals_cover_the_repeats_and_not_the_warm_up():
    profile = flopsx.measure(linear(), (batch(),), backward=True, warmup=2, repeat=3)
    assert (profile.steps, profile[""].calls) == (3, 3)
    assert macs(profile.total) == (1536, 1536, 0)
    assert profile.total.backward.flops == 2 * 1536  # no gradient was added to an earlier one


def test_inputs_may_be_a_tensor_keywords_or_a_shape():
    model = linear().double()
    x = batch().double()
    for inputs in ({"args": x}, {"args": [x]}, {"kwargs": {"input": x}}, {"input_shape": (4, 8)}):
        assert flopsx.measure(model, **inputs).total.forward.macs == 512
    tokens = nn.Sequential(nn.Embedding(10, 8), linear())
    assert flopsx.measure(tokens, input_shape=(2, 2)).total.forward.macs == 512


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails):
    def last(self, x):
        self.eval()
        self.counter = self.counter + random.random()
        return x if not fails else 1 / 0

    model = nn.Sequential(nn.ReLU(inplace=True), linear(), nn.BatchNorm1d(16), nn.Dropout())
    model.append(Calls(last))
    model[-1].register_buffer("counter", torch.zeros(()))
    model[1].weight.grad = gradient = torch.ones(16, 8)
    x = batch()

    def state():
        tensors = [x, gradient, torch.get_rng_state(), *model.state_dict().values()]
        modes = [module.training for module in model.modules()]
        return [tensor.tolist() for tensor in tensors], modes, random.getstate()

    before = state()
    try:
        flopsx.measure(model, x, backward=True)
    except ZeroDivisionError:
        assert fails
    assert state() == before
    assert model[1].weight.grad is gradient
    assert model[2].weight.grad is None


def test_the_users_graph_is_not_touched():
    model, source = nn.Sequential(linear(), nn.BatchNorm1d(16)), batch(grad=True)
    x = source * 2
    pending = model(x).square().sum()
    assert flopsx.measure(model, x, backward=True).total.backward.macs == 1024
    assert source.grad is None
    pending.backward()


def test_the_made_up_gradient_is_not_the_models_work():
    profile = flopsx.measure(linear(), batch(), backward=True)
    assert [op.name for op in profile.ops if op.module is None] == []
    assert profile.total.forward.bytes == 4 * (4 * 8 + 8 * 16 + 4 * 16)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    rows: list


class Locked:
    def __init__(self, rows):
        self.rows, self.lock, self.itself = rows, threading.Lock(), self


class AdoptsState(Locked):
    def __setstate__(self, state):
        self.__dict__ = state


@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        Locked,
        AdoptsState,
        collections.namedtuple("Named", "rows"),
        lambda rows: types.SimpleNamespace(rows=collections.deque(rows)),
    ],
)
def test_each_call_gets_the_cache_as_the_user_left_it(make):
    def forward(self, x, caches):
        rows = caches["layers"][0].rows
        rows[0].mul_(2)
        rows.append(x)
        return self.layer(torch.cat(list(rows)))

    model, first = Calls(forward, layer=linear()), torch.ones(4, 8, requires_grad=True) * 1
    cache = make([first])
    inputs = batch(), {"layers": [cache]}
    assert flopsx.measure(model, inputs, repeat=3).total.forward.macs == 3 * 1024
    assert get_model_profile(model, args=inputs, print_profile=False, as_string=False)[1] == 1024
    assert (len(cache.rows), cache.rows[0] is first, first.sum().item()) == (1, True, 32)


def test_modules_and_queues_among_the_inputs_stay_themselves_and_a_generator_is_not_advanced():
    def forward(_, tools):
        tools.results.put(torch.rand(1, generator=tools.generator).item())
        return tools.layer(batch())

    model, generator = Calls(forward, layer=linear()), torch.Generator().manual_seed(0)
    tools = types.SimpleNamespace(layer=model.layer, results=queue.Queue(), generator=generator)
    assert flopsx.measure(model, tools)["layer"].forward.macs == 512
    assert list(tools.results.queue) == [torch.rand(1, generator=generator).item()] * 2


def test_backward_follows_the_loss_if_there_is_one():
    def forward(self, x):
        return {"other": self.b(x), "loss": self.a(x).sum()}

    profile = flopsx.measure(Calls(forward, a=linear(), b=linear()), batch(), backward=True)
    assert (profile["a"].backward.macs, profile["b"].backward.macs) == (512, 0)


def test_generate_shows_prefill_and_decode_apart():
    class Generator(nn.Sequential):
        def generate(self, prompt):
            self(prompt)
            return [self(prompt[-1:]) for _ in range(5)]

    profile = flopsx.measure(Generator(linear()), batch(), method="generate", repeat=2)
    assert (profile["prefill"].forward.macs, profile["decode"].forward.macs) == (1024, 1280)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"args": batch(), "input_shape": (4, 8)}, ValueError, "not both"),
        ({"input_shape": 8}, ValueError, "sequence of sizes"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a mapping"),
        ({"method": "generate"}, ValueError, "no method named 'generate'"),
        ({"repeat": 0}, ValueError, "repeat must be at least 1"),
        ({"args": batch(), "backward": True}, ValueError, "frozen"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        flopsx.measure(linear().requires_grad_(False), **arguments)
