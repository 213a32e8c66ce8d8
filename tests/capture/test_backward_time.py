"""Backward time that no op takes goes to the module whose code took it."""

import time

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import Calls, assert_consistent, batch, linear, observe

WAIT = 0.05


def wait(value=None, *_):
    time.sleep(WAIT)
    return value


def nothing(*_):
    pass


class Waits(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return wait(gradient)


def offloaded(self, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, wait):
        return self.inner(x).exp()


def hooked(register, work):
    def forward(self, x):
        result = work(self, x)
        register(result)
        return result

    return forward


def on_tensor(result):
    result.register_hook(wait)


def after_node(result):
    result.grad_fn.register_hook(lambda *_: wait())


def with_op(self, x):
    return self.inner(x).tanh()


def without_op(self, x):
    return x.view(4, 8)


# The forward of the middle layer, and how often its backward waits.
MIDDLES = {
    "unpack hook": (offloaded, 3),
    "custom function": (lambda _, x: Waits.apply(x), 1),
    "hook before an op": (hooked(on_tensor, with_op), 1),
    "hook after an op": (hooked(after_node, with_op), 1),
    "hook before a view": (hooked(on_tensor, without_op), 1),
    "hook after a view": (hooked(after_node, without_op), 1),
}


def assert_waits(profile, **expected):
    """Each moment is charged once, so no other layer has a wait that the right one has."""
    seconds = {name: profile[name].backward.host_seconds for name in expected}
    assert all(seconds[name] >= count * WAIT for name, count in expected.items()), seconds
    assert_consistent(profile)


def between_layers(middle):
    parts = {"first": linear(8, 8), "middle": middle, "last": linear(8, 8)}
    return Calls(lambda self, x: self.last(self.middle(self.first(x))), **parts)


@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize("others", ["no hooks", "hooks on the weights"])
@pytest.mark.parametrize("kind", MIDDLES)
def test_a_wait_is_its_layers(kind, others, detail):
    forward, waits = MIDDLES[kind]
    model = between_layers(Calls(forward, inner=linear(8, 8)))
    for weight in model.parameters() if others != "no hooks" and "view" not in kind else ():
        weight.register_hook(nothing)
    profile = observe(lambda: model(batch()).sum().backward(), model, detail=detail)
    assert_waits(profile, middle=waits)


def test_an_unpack_hook_is_told_from_a_slow_hook_just_before_it():
    model = between_layers(Calls(offloaded, inner=linear(8, 8)))
    model.last.weight.register_post_accumulate_grad_hook(lambda _: wait())
    assert_waits(observe(lambda: model(batch()).sum().backward(), model), middle=3, last=1)


def test_a_saved_tensor_still_shows_its_unpack_hook():
    with flopsx.profile(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, wait):
        output = batch().requires_grad_().sin()
    assert output.grad_fn._raw_saved_self.unpack_hook is wait


@pytest.mark.parametrize("when", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("name", ["first", "middle", "last"])
def test_a_hook_on_a_weight_is_its_layers(name, when):
    model = between_layers(linear(8, 8))
    getattr(getattr(model, name).weight, when)(lambda _: wait())
    assert_waits(observe(lambda: model(batch()).sum().backward(), model), **{name: 1})


def test_custom_functions_in_a_row_are_told_apart():
    model = nn.Sequential(*(Calls(lambda _, x: Waits.apply(x)) for _ in range(3)))
    x, gradient = batch().requires_grad_(), batch()
    assert_waits(observe(lambda: model(x).backward(gradient), model), **dict.fromkeys("012", 1))


def test_hooks_that_cannot_be_told_apart_are_the_time_of_the_module_around_them():
    pair = nn.Sequential(*(Calls(hooked(on_tensor, without_op)) for _ in range(2)))
    model = between_layers(pair)
    profile = observe(lambda: model(batch()).sum().backward(), model)
    assert profile["middle"].own.backward.host_seconds >= 2 * WAIT


def test_a_region_that_hooks_open_and_close_keeps_the_modules_within_it():
    model, region = between_layers(linear(8, 8)), flopsx.region("inner layers")

    def run():
        hidden = model.first(batch())
        output = model.last(model.middle(hidden))
        output.register_hook(lambda _: region.__enter__() and None)
        hidden.register_hook(lambda _: region.__exit__(None, None, None) and None)
        output.sum().backward()

    profile = observe(run, model)
    assert [profile[name].backward.macs for name in ("first", "middle", "last")] == [256, 512, 512]
    assert profile["inner layers"].backward.macs == 1024


def test_a_pass_that_fails_leaves_no_trace_in_what_follows():
    model = between_layers(linear(8, 8))

    def run():
        with model.middle.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            model(batch()).sum().backward()
        with flopsx.region("after"):
            wait(model(batch()))

    after = observe(run, model)["after"]
    assert (after.forward.macs, after.backward.host_seconds) == (3 * 256, 0)
    assert after.forward.host_seconds >= WAIT


def test_a_pass_within_a_hook_returns_to_the_outer_one():
    model, side = between_layers(linear(8, 8)), linear(8, 8)
    loss = []
    model.middle.weight.register_hook(lambda _: wait(loss.pop().backward()))

    def run():
        loss.append(side(batch()).sum())
        model(batch()).sum().backward()

    profile = observe(run, nn.ModuleDict({"model": model, "side": side}))
    assert (profile["side"].backward.macs, profile["model.first"].backward.macs) == (256, 256)
    assert profile["model.middle"].backward.host_seconds >= WAIT


@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_that_is_only_stored_counts_as_use(sparse):
    model = nn.ModuleDict({name: nn.Embedding(9, 8, sparse=sparse) for name in ("used", "idle")})
    profile = observe(lambda: model["used"](torch.arange(4)).exp().sum().backward(), model)
    assert [each.name for each in profile.unused_parameters] == ["idle.weight"]


def test_saved_tensor_hooks_work_as_usual_also_after_the_profile():
    x, packed = batch().requires_grad_(), []
    with (
        flopsx.profile(),
        torch.autograd.graph.saved_tensors_hooks(
            lambda each: packed.append(each.detach()) or len(packed) - 1, packed.__getitem__
        ),
    ):
        y = x.exp()
    assert (y.grad_fn._raw_saved_result.data, len(packed)) == (0, 1)
    y.sum().backward()
    assert torch.equal(x.grad, x.exp())
