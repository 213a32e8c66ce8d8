"""Steps are found when a model is only called inside a compiled function."""

import pytest
import torch
from torch import nn

from flopsx.capture.steps.sources.finder import StepFinder
from flopsx.facade import public
from flopsx.options import Options
from tests.compiled.common import PRODUCT, mlp, rows
from tests.helpers import macs


def found_in(program, **options):
    finder = StepFinder(Options(**options), None, "auto", lambda: None)
    finder.start()
    try:
        program()
    finally:
        profile = finder.finish()
    return public(profile)


@pytest.mark.parametrize("skip", [0, 2])
def test_training(skip):
    model = mlp()
    loss_of = torch.compile(lambda x: model(x))

    def program():
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            loss_of(rows()).sum().backward()
            optimizer.step()

    profile, steps = found_in(program, skip=skip), 5 - skip
    assert (profile.steps, profile["2"].calls, profile.samples) == (steps, steps, 16 * steps)
    assert macs(profile["2"]) == (steps * PRODUCT, steps * 2 * PRODUCT, 0)


def test_another_backend_has_steps_and_totals_and_says_why_it_has_no_modules():
    model = mlp()
    predict = torch.compile(lambda x: model(x.flatten(0, 1)), backend="eager", dynamic=True)
    profile = found_in(lambda: [predict(torch.ones(size, 8, 32)) for size in (2, 4, 6)])
    assert (profile.steps, profile.samples) == (3, 12 * 8)
    assert profile.total.forward.macs == 12 * 8 * 2 * 32 * 32
    assert "Sequential runs in compiled code" in " ".join(profile.notes)
    graphs = [value for name, value in globals().items() if name.startswith("__compiled_fn")]
    assert {type(each).__name__ for each in graphs} == {"function"}


def test_a_compiled_model_is_not_reported_a_second_time():
    compiled = torch.compile(nn.Sequential(mlp(), mlp()), backend="eager")
    profile = found_in(lambda: [compiled(rows()) for _ in range(4)], skip=1)
    assert (profile.steps, profile.samples) == (3, 48)


def test_a_teacher_without_gradients_adds_no_samples():
    student, teacher = mlp(), mlp()

    @torch.compile(backend="eager")
    def loss_of(x):
        with torch.no_grad():
            target = teacher(x[:4])
        return (student(x)[:4] - target).sum()

    def program():
        optimizer = torch.optim.SGD(student.parameters())
        for _ in range(3):
            loss_of(rows()).backward()
            optimizer.step()

    profile = found_in(program)
    assert (profile.steps, profile.samples) == (3, 48)
