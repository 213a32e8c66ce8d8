"""What counts as the optimizer phase. `linear()` has 128 weights, and a `batch()` has 4 rows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import flopsx
from tests.helpers import assert_consistent


def train(after_backward, steps=3, marks_steps=True):
    """Returns the profile, and that of the same loop with no update."""

    def run(update):
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3, bias=False))
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
        state["average"] = [each.detach().clone() for each in model.parameters()]
        loader = torch.utils.data.DataLoader([torch.ones(8)] * 4 * steps, batch_size=4)
        with flopsx.profile(model) as profiler:
            for batch in loader:
                loss = model(batch / 255 + torch.randn(4, 8)).sum()
                loss.backward()
                update(**state)
                marks_steps and profiler.step()
        assert_consistent(profiler.result())
        return profiler.result()

    return run(after_backward), run(lambda **_: None)


def by_norm(model, optimizer, **_):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def by_norm_with_lists(model, optimizer, **_):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()


def by_value(model, optimizer, **_):
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()


def averaged(model, optimizer, average):
    optimizer.step()
    for mean, parameter in zip(average, model.parameters(), strict=True):
        mean.mul_(0.9).add_(parameter.data, alpha=0.1)


def averaged_with_lists(model, optimizer, average):
    optimizer.step()
    with torch.no_grad():
        torch._foreach_lerp_(average, list(model.parameters()), 0.1)


def by_hand(model, **_):
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad / (parameter.grad.norm() + 1e-8)


def orthogonalized(model, **_):
    with torch.no_grad():
        gradient = model[0].weight.grad / 2
        model[0].weight -= gradient @ (gradient.T @ gradient)


UPDATES = [by_norm, by_norm_with_lists, by_value, averaged, averaged_with_lists, by_hand]


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("update", [*UPDATES, orthogonalized])
def test_an_update_adds_nothing_to_the_forward_pass_and_takes_nothing_from_it(update, marks_steps):
    profile, plain = train(update, marks_steps=marks_steps)
    forward, usual = profile.total.forward, plain.total.forward
    assert (forward.flops, forward.bytes) == (usual.flops, usual.bytes)
    assert profile.total.optimizer.flops >= 3 * 128
    assert plain.total.optimizer.bytes == 0


def test_a_moving_average_has_its_arithmetic():
    profile, _ = train(averaged)
    assert profile.total.optimizer.flops == 3 * (128 + 16 + 48) * (1 + 2)


def test_metrics_after_the_update_are_forward_work():
    def update(**state):
        averaged(**state)
        torch.ones(4, 3).exp()

    profile, plain = train(update)
    assert profile.total.forward.flops == plain.total.forward.flops + 3 * 12


@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad])
def test_a_forward_pass_outside_any_module_is_not_taken_for_an_update(grad):
    model, x = nn.Linear(8, 16), torch.ones(4, 8)
    with flopsx.profile(model) as profiler:
        for _ in range(3):
            model(x).sum().backward()
            with grad():
                x @ model.weight.T + model.bias
    assert profiler.result().total.optimizer.bytes == 0


def test_a_penalty_on_the_weights_is_forward_work():
    model = nn.Linear(8, 16, bias=False)
    with flopsx.profile(model) as profiler:
        for _ in range(3):
            model.weight.square().sum().backward()
    assert profiler.result().total.forward.flops == 3 * 2 * 128


def test_all_of_the_scalers_work_is_part_of_the_update():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))

    def update(model, optimizer, **_):
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    profile, plain = train(update)
    assert profile.total.forward.flops == plain.total.forward.flops


def test_a_collective_amid_the_update_is_part_of_it():
    def clip(model):
        norm = model.weight.grad.norm()
        dist.all_reduce(norm)
        model.weight.grad.div_(norm)

    model = nn.Linear(8, 16)
    optimizer = torch.optim.SGD(model.parameters())
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with flopsx.profile(model) as profiler:
            model(torch.ones(4, 8)).sum().backward()
            clip(model)
            optimizer.step()
            dist.all_reduce(torch.ones(3))  # as for logging
    finally:
        dist.destroy_process_group()
    assert {row.phase: row.bytes for row in profiler.result().collectives} == {
        "optimizer": 4,
        "forward": 12,
    }
