"""How `flopsx run` finds steps. A call of `linear()` on `rows(n)` has 128 × n MACs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx.capture.steps.sources.finder import StepFinder
from flopsx.facade import public
from flopsx.options import Options
from tests.helpers import Calls, assert_consistent, linear


def rows(count):
    return torch.ones(count, 8)


def found(program, skip=0, every=1, steps=None, step_on="auto"):
    finder = StepFinder(Options(skip=skip, every=every), steps, step_on, after_step=lambda: None)
    finder.start()
    try:
        program()
    finally:
        profile = public(finder.finish())
    assert_consistent(profile)
    return profile


def inference():
    model, transform = nn.Sequential(nn.Sequential(linear()), nn.Identity()), nn.Identity()
    for step in range(7):
        model(transform(transform(rows(2**step))))


def training():
    inner = linear()
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(7):
        model(rows(2**step)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("program", [inference, training])
@pytest.mark.parametrize(
    ("options", "observed"),
    [
        ({}, range(7)),
        ({"skip": 2}, range(2, 7)),
        ({"steps": 2}, [0, 1]),
        ({"every": 3}, [0, 3, 6]),
        ({"skip": 1, "every": 2, "steps": 2}, [1, 3]),
        ({"skip": 9}, []),
        ({"skip": 1, "every": 2, "step_on": "model"}, [1, 3, 5]),
    ],
)
def test_exactly_the_chosen_steps_are_observed(program, options, observed):
    profile = found(program, **options)
    assert profile.steps == len(observed)
    assert profile[""].forward.macs == 128 * sum(2**step for step in observed)
    assert profile[""].calls == len(observed)


def test_set_up_is_left_out():
    def program():
        rows(4) @ torch.ones(8, 1000)
        linear()(rows(4))

    assert found(program).total.forward.macs == 512


def test_accumulated_batches_are_one_step():
    def program():
        model = linear()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            for _ in range(4):
                model(rows(1)).sum().backward()
            optimizer.step()

    profile = found(program, steps=2)
    assert (profile.steps, profile[""].calls) == (2, 8)


@pytest.mark.parametrize("second_is_idle", [False, True])
def test_several_optimizers_share_a_step(second_is_idle):
    def program():
        models = [linear(), linear()]
        optimizers = [torch.optim.SGD(model.parameters()) for model in models]
        for _ in range(5):
            for model, optimizer in list(zip(models, optimizers, strict=True))[
                : 2 - second_is_idle
            ]:
                model(rows(1)).sum().backward()
                optimizer.step()

    profile = found(program)
    assert (profile.steps, profile.total.forward.macs) == (5, 5 * 128 * (2 - second_is_idle))


def test_a_model_that_runs_in_a_closure_keeps_its_phases():
    def program():
        model = linear()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            optimizer.step(lambda: model(rows(1)).sum().backward())

    profile = found(program)
    assert (profile.steps, profile[""].forward.macs) == (2, 256)
    assert profile.total.optimizer.flops == 2 * found(program, skip=1).total.optimizer.flops > 0


def test_what_is_not_a_step_is_explained():
    def only_evaluates():
        model = linear()
        torch.optim.SGD(model.parameters())
        model(rows(1)), model(rows(1))

    assert "--step-on model" in found(only_evaluates).notes[0]
    assert found(lambda: rows(1).sum()).notes == ("No module was called, so nothing was observed.",)


class Clipping(torch.optim.SGD):
    def step(self):
        super().step()


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters)
        super().__init__(self.inner.param_groups[0]["params"], {})

    def step(self):
        self.inner.step()


def with_optimizers(kinds, idle=0):
    def program():
        model = linear()
        optimizers = [kind(model.parameters()) for kind in [torch.optim.SGD] * idle + kinds]
        for step in range(7):
            model(rows(2**step)).sum().backward()
            for optimizer in optimizers[idle:]:
                optimizer.step()

    return program


SGD = torch.optim.SGD


@pytest.mark.parametrize(
    ("kinds", "idle"),
    [([SGD], 1), ([SGD, SGD], 0), ([SGD, SGD], 1), ([Clipping], 1), ([Wrapping], 0)],
)
@pytest.mark.parametrize(
    ("options", "observed"),
    [
        ({}, range(7)),
        ({"skip": 1}, range(1, 7)),
        ({"skip": 2}, range(2, 7)),
        ({"steps": 1}, [0]),
        ({"steps": 2}, [0, 1]),
        ({"skip": 1, "steps": 1}, [1]),
        ({"every": 3}, [0, 3, 6]),
    ],
)
def test_idle_several_and_nested_optimizers_give_the_true_steps(kinds, idle, options, observed):
    profile = found(with_optimizers(kinds, idle), **options)
    assert profile.steps == len(observed)
    assert profile[""].forward.macs == 128 * sum(2**step for step in observed)
    assert profile[""].backward.macs == profile[""].forward.macs
    assert (profile.regions, profile.unused_parameters) == ((), ())


@pytest.mark.parametrize("order", ["ffs", "sff"])
def test_the_faster_optimizer_sets_the_pace(order):
    def program():
        model = linear()
        optimizers = {name: SGD(model.parameters()) for name in "fs"}
        for name in order * 4:
            model(rows(1)).sum().backward()
            optimizers[name].step()

    profile = found(program)
    assert (profile.steps, profile[""].calls) == (8, 12)


def test_evaluation_is_a_region_and_no_part_of_any_step():
    def program():
        model, teacher = linear(), linear().eval()
        optimizer = SGD(model.parameters())
        for _ in range(3):
            with flopsx.region("validate"), torch.no_grad():
                model.eval()(rows(10)) @ torch.ones(16, 1)
            model.train()
            x = rows(1) @ torch.ones(8, 8)
            with torch.no_grad():
                target = teacher(x)
            (model(x) - target).sum().backward()
            optimizer.step()
        with torch.inference_mode():
            model.eval()(rows(10))

    profile = found(program)
    assert (profile.steps, profile.total.forward.macs) == (3, 3 * (64 + 2 * 128))
    evaluation = profile["evaluation"]
    assert (evaluation.calls, evaluation.forward.macs) == (4, 4 * 1280 + 3 * 160)
    assert profile["validate"].forward.macs == 3 * (1280 + 160)


def test_a_program_that_never_trains_keeps_its_work():
    def program():
        model = linear().eval()
        program.optimizer = SGD(model.parameters())
        with torch.no_grad():
            model(rows(1))

    profile = found(program)
    assert (profile.steps, profile.total.forward.macs, profile.wall_seconds > 0) == (1, 128, True)
