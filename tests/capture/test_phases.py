import collections
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear, macs, observe, train


def flops_by_op(profile, module, phase):
    flops = collections.Counter()
    for op in profile.ops:
        if (op.module, op.phase) == (module, phase):
            flops[op.name] += op.flops
    return dict(flops)


def test_backward_goes_to_the_module_that_made_the_node():
    profile = train(nn.Sequential(linear(), nn.Tanh(), linear(16, 2)), batch())
    assert macs(profile["0"]) == (512, 512, 0)  # its input needs no gradient
    assert macs(profile["2"]) == (128, 256, 0)
    assert flops_by_op(profile, "1", "backward") == {"aten::tanh_backward": 3 * 64}


def test_a_bias_gradient_belongs_to_its_layer():
    profile = train(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2)), batch())
    assert flops_by_op(profile, "0", "backward") == {"aten::mm": 1024, "aten::sum": 64}
    assert flops_by_op(profile, "1", "backward") == {"aten::mm": 512, "aten::sum": 8}
    assert profile.total.own.backward.flops == 0


def test_accumulating_a_gradient_belongs_to_its_layer():
    model = nn.Sequential(linear(), linear(16, 2))
    model(batch()).sum().backward()
    profile = train(model, batch())
    assert [flops_by_op(profile, name, "backward")["aten::add_"] for name in "01"] == [128, 32]


def test_a_parents_own_ops_between_children_stay_its_own():
    model = Calls(lambda self, x: self.a(x) @ self.b(x).T, a=linear(), b=linear())
    assert macs(train(model, batch())[""].own) == (256, 512, 0)


def test_a_custom_function_has_its_ops_and_its_time():
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(0.03)
            return gradient @ torch.eye(16)

    profile = train(nn.Sequential(linear(), Calls(lambda _, x: Slow.apply(x))), batch())
    assert macs(profile["1"]) == (0, 1024, 0)
    assert profile["1"].backward.host_seconds >= 0.03


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_modules_are_recomputed(reentrant):
    block = nn.Sequential(linear(), nn.Tanh())
    model = Calls(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block)
    profile = train(model, batch(grad=True))
    assert macs(profile["block.0"]) == (512, 1024, 512)
    assert profile["block.0"].calls == 1
    assert profile["block.0"].recompute.host_seconds > 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_plain_ops_in_a_checkpoint_are_recomputed_where_they_first_ran(reentrant):
    def forward(self, x):
        def part(x):
            return self.last(x @ torch.ones(8, 8))

        return checkpoint(part, x, use_reentrant=reentrant)

    block = Calls(forward, last=nn.Sequential(linear(), nn.Tanh()))
    profile = train(nn.Sequential(block), batch(grad=True))
    assert macs(profile["0"].own) == (256, 256, 256)
    assert macs(profile["0.last"]) == (512, 1024, 512)


def test_a_recomputation_that_stops_early_leaves_the_stack_right():
    block = nn.Sequential(linear(), linear(16, 2))
    model = Calls(
        lambda self, x: checkpoint(self.block, self.first(x), use_reentrant=False),
        first=linear(8, 8),
        block=block,
    )
    profile = train(model, batch())
    assert macs(profile["block.1"]) == (128, 256, 0)  # its inputs are all that backward needs
    assert macs(profile["first"]) == (256, 256, 0)


def test_a_double_backward_goes_to_the_first_forwards_module():
    model = nn.Sequential(linear())

    def run():
        x = batch(grad=True)
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    assert macs(observe(run, model)["0"]) == (512, 1024, 0)


def test_a_retained_graph_counts_each_pass():
    model = linear()

    def run():
        loss = model(batch()).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    assert macs(observe(run, model)[""]) == (512, 1024, 0)


def test_a_graph_from_a_finished_thread_is_placed():
    model, losses = nn.Sequential(linear()), []

    def run():
        thread = threading.Thread(target=lambda: losses.append(model(batch()).sum()))
        thread.start()
        thread.join()
        losses[0].backward()

    assert macs(observe(run, model)["0"]) == (512, 512, 0)


def test_a_graph_from_before_the_profile_goes_to_its_weights_module():
    model = linear()
    with flopsx.profile(model):
        loss = checkpoint(lambda x: model(x).tanh(), batch(), use_reentrant=False).sum()
    profile = observe(loss.backward, model)
    assert (macs(profile.total), macs(profile.total.own)) == ((0, 512, 512), (0, 0, 0))


def test_a_graph_of_very_many_module_calls_is_placed_whole():
    cell = nn.Sequential(nn.Tanh(), nn.Sigmoid())

    def run():
        x = torch.ones(1, requires_grad=True)
        for _ in range(50_000):
            x = cell(x)
        x.backward()

    profile = observe(run, cell)
    assert (profile["0"].backward.flops, profile.notes) == (150_000, ())


@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_step_is_a_phase_of_its_own(mode):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **mode)

    def run():
        model(batch()).sum().backward()
        optimizer.step()

    total = observe(run, model).total
    assert (total.optimizer.flops, total.optimizer.bytes) == (128, 3 * 128 * 4)
    assert total.forward.flops == 1024 + 64


def test_a_closure_inside_an_optimizer_step_keeps_its_phases():
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    weights = torch.ones(16, 3)
    profile = observe(
        lambda: optimizer.step(lambda: (model(batch()) @ weights).sum().backward()), model
    )
    assert macs(profile.total) == (704, 704, 0)
    assert profile.total.optimizer.flops == 128


def test_an_optimizer_step_that_raises_ends_its_phase():
    optimizer = torch.optim.SGD(linear().parameters(), lr=0.1)

    def run():
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        batch() @ torch.ones(8, 16)

    assert observe(run).total.forward.macs == 512
