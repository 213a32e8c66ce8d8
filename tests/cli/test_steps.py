"""How `flopsx run` finds steps. A call of `linear()` on `rows(n)` has 128 × n MACs."""

import math
import pickle
import time

import cloudpickle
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


def found(program, *, steps=None, step_on="auto", **options):
    finder = StepFinder(Options(**options), steps, step_on, after_step=lambda: None)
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


@pytest.mark.parametrize("changes_mode", [False, True])
@pytest.mark.parametrize("when", [(0, 3), (1, 4), (2, 3), (5,)])
def test_evaluation_is_a_region_and_no_part_of_any_step(when, changes_mode):
    def program():
        model, teacher = linear(), linear().eval()
        optimizer = SGD(model.parameters())
        for step in range(6):
            if step in when:
                with flopsx.region("validate"), torch.no_grad():
                    model.train(not changes_mode)(rows(10)) @ torch.ones(16, 1)
                model.train()
            x = rows(1) @ torch.ones(8, 8)
            with torch.no_grad():
                target = teacher(x)
            (model(x) - target).sum().backward()
            optimizer.step()
        with torch.inference_mode():
            model.train(not changes_mode)(rows(10))

    profile, count = found(program), len(when)
    is_first = 0 in when  # then the first step's input is made after the first model call
    assert profile.steps == profile.step_times.count + bool(profile.warm_up) == 6
    assert profile.total.forward.macs == 6 * 2 * 128 + (5 + is_first) * 64
    evaluation = profile["evaluation"]
    assert (evaluation.calls, evaluation.forward.macs) == (count + 1, 1280 + count * 1440)
    assert profile["validate"].forward.macs == count * (1280 + 160)


@pytest.mark.parametrize("skip", [0, 1, 2])
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_pass_in_eval_mode_that_comes_in_every_step_is_part_of_the_steps(place, skip):
    def program():
        model = Calls(lambda self, x: (time.sleep(0.01), self.inner(x))[1], inner=linear())
        optimizer = SGD(model.parameters())

        def roll_out():
            with torch.no_grad():
                model.eval()(rows(10))
            model.train()

        for _ in range(5):
            place == "before" and roll_out()
            model(rows(1)).sum().backward()
            optimizer.step()
            place == "after" and roll_out()

    profile, steps = found(program, skip=skip), 5 - skip
    rollouts = steps - (place == "after" and skip == 0)  # each comes after the step before
    assert (profile.steps, profile[""].forward.macs) == (steps, steps * 128 + rollouts * 1280)
    assert (profile.regions, profile.run.evaluation) == ((), 0)
    assert profile.wall_seconds >= 0.01 * (steps + rollouts)
    assert profile.step_times.min >= (0.02 if rollouts == steps else 0.01)


@pytest.mark.parametrize("calls", [1, 30])
@pytest.mark.parametrize("mode", ["train", "eval", "backward"])
def test_passes_after_the_last_update_are_no_step(mode, calls):
    def program():
        model = linear()
        optimizer = SGD(model.parameters())
        for _ in range(3):
            model(rows(2)).sum().backward()
            optimizer.step()
        for _ in range(calls):
            loss = model.train(mode != "eval")(rows(7)).sum()
            mode == "backward" and loss.backward()

    profile = found(program)
    assert (profile.steps, profile.samples, profile[""].calls) == (3, 6, 3)
    assert profile.total.forward.macs == profile.total.backward.macs == 3 * 256


def test_a_long_loop_after_the_last_update_is_cut_off_when_snapshots_are_too_costly(monkeypatch):
    monkeypatch.setattr("flopsx.capture.steps.sources.last_step._FREE_SECONDS", -1)

    def program():
        training()
        model = linear()
        for _ in range(50):
            model(rows(1))

    profile = found(program)
    assert (profile.steps, profile.total.forward.macs) == (7, 128 * 127 + 128)


@pytest.mark.parametrize("saves", [False, True])
def test_the_last_step_of_inference_ends_with_its_model_call(saves, tmp_path):
    def program():
        inference()
        time.sleep(0.3)
        saves and torch.save(rows(1), tmp_path / "results.pt")
        time.sleep(0.3)

    profile = found(program)
    assert profile.steps == 7
    assert profile.wall_seconds < 0.3
    assert profile.run.other >= 0.6


def test_an_update_that_the_scaler_skips_still_ends_a_step():
    def program():
        model, scaler = linear(), torch.amp.GradScaler("cpu")
        optimizer = SGD(model.parameters())
        for step in range(6):
            scaler.scale(model(rows(1)).sum() * (math.inf if step in (0, 3, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    profile = found(program)
    assert (profile.steps, profile[""].calls) == (6, 6)
    assert {op.phase for op in profile.ops if "_amp_" in op.name} == {"optimizer"}


def test_a_compiled_optimizer_keeps_its_one_graph_and_still_ends_the_steps():
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad.sign())

    graphs = []

    def program():
        model = linear()
        optimizer = Sign(model.parameters(), {})
        update = torch.compile(
            lambda: optimizer.step(),
            backend=lambda graph, _: graphs.append(graph) or graph.forward,
            fullgraph=True,
        )
        for _ in range(4):
            for _ in range(2):
                model(rows(1)).sum().backward()
            update()

    profile = found(program)
    assert (len(graphs), profile.steps, profile[""].calls) == (1, 4, 8)


def test_an_optimizer_for_each_parameter_makes_one_step():
    def program():
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
        optimizers = {each: SGD([each]) for each in model.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())
        for _ in range(3):
            model(rows(1)).sum().backward()

    assert found(program).steps == 3


def test_a_model_that_only_calls_its_parts_keeps_its_names():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = linear(), nn.Linear(16, 2)

        def training_step(self, x):
            return self.head(self.encoder(x)).sum()

    def program():
        task = Task()
        optimizer = SGD(task.parameters())
        for _ in range(2):
            task.training_step(rows(1)).backward()
            optimizer.step()

    profile = found(program)
    assert [(node.name, node.forward.macs) for node in profile.modules] == [
        ("", 320),
        ("encoder", 256),
        ("head", 64),
    ]


def test_a_program_that_never_trains_keeps_its_work():
    def program():
        model = linear().eval()
        program.optimizer = SGD(model.parameters())
        with torch.no_grad():
            model(rows(1))

    profile = found(program)
    assert (profile.steps, profile.total.forward.macs, profile.wall_seconds > 0) == (1, 128, True)


@pytest.mark.parametrize("options", [{}, {"skip": 1}, {"skip": 1, "every": 2}])
def test_each_step_has_one_moving_average(options):
    def program():
        model = linear()
        optimizer, average = SGD(model.parameters()), model.weight.detach().clone()
        for _ in range(5):
            model(rows(1)).sum().backward()
            optimizer.step()
            average.lerp_(model.weight.detach(), 0.1)

    profile = found(program, **options)
    averages = [(op.phase, op.calls) for op in profile.ops if op.name == "aten::lerp_"]
    assert averages == [("optimizer", profile.steps)]


def test_a_script_s_optimizer_can_be_sent_to_a_worker():
    def program():
        class Own(SGD):
            pass

        copied = pickle.loads(cloudpickle.dumps(Own(linear().parameters(), lr=0.5)))
        assert copied.defaults["lr"] == 0.5

    found(program)


def test_parameters_can_be_swapped_after_a_call():
    def program():
        model = linear()
        model(rows(1))
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(16, 8)))
        model(rows(1))

    assert found(program).steps == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["quantized", "lazy"])
def test_a_model_without_plain_parameters_makes_steps(kind):
    model = nn.Sequential(nn.LazyLinear(16) if kind == "lazy" else linear())
    if kind == "quantized":
        model = torch.ao.quantization.quantize_dynamic(model)
    profile = found(lambda: [model(rows(2)) for _ in range(5)])
    assert (profile.steps, profile.samples) == (5, 10)
