import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear, observe, train, with_torchscript

NEVER_RAN = "its module never ran"
NOT_IN_LOSS = "its module ran, but the result did not reach the loss"
NO_USE = "no use of it reached the loss"
SOME_STEPS = "only some steps use it"


def faulty():
    def forward(self, x):
        self.wasted(x)
        return self.used(x)

    return Calls(forward, used=linear(), wasted=linear(8, 2), idle=linear(8, 3))


@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize("given", [True, False])
def test_each_is_named_with_its_size_and_reason(given, detail):
    model = faulty()
    profile = observe(
        lambda: model(batch()).sum().backward(), model if given else None, detail=detail
    )
    assert profile.unused_parameters == (
        ("wasted.weight", 16, NOT_IN_LOSS, 0, 1),
        ("idle.weight", 24, NEVER_RAN, 0, 1),
    )
    assert "idle.weight" in str(profile)


def test_a_parameter_used_in_some_steps_says_in_how_many():
    model = Calls(
        lambda self, x, on: self.b(self.a(x)) if on else self.a(x), a=linear(), b=linear(16, 2)
    )
    with flopsx.profile(model) as profiler:
        for step in range(5):
            model(batch(), step < 2).sum().backward()  # b.grad stays set throughout
            profiler.step()
            with torch.no_grad():
                model(batch(), True)
            profiler.step()
    assert profiler.result().unused_parameters == (("b.weight", 32, SOME_STEPS, 2, 5),)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = linear(), linear(8, 3)

    def forward(self, x):
        return self.a(x) + self.b(x).detach().sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize(
    "inline",
    [
        lambda model: torch.export.export(model, (batch(),)).module(),
        with_torchscript(lambda model: torch.jit.trace(model, batch())),
    ],
)
def test_an_inlined_module_is_not_said_never_to_have_run(inline, detail):
    model = inline(Heads())
    model(batch())
    profile = observe(lambda: model(batch()).sum().backward(), model, detail=detail)
    ((name, _, reason, *_),) = profile.unused_parameters
    assert (name, reason in (NO_USE, NOT_IN_LOSS)) == ("b.weight", True)


@pytest.mark.parametrize(
    ("part", "use"),
    [
        (nn.Linear(8, 3), lambda part, x: nn.functional.linear(x, part.weight, part.bias)),
        (nn.Linear(8, 3), lambda part, x: part.forward(x)),
        (nn.LayerNorm(8), lambda part, x: x * part.weight + part.bias),
        (nn.Embedding(9, 8), lambda part, x: x + part.weight[:4]),
    ],
)
def test_nor_is_one_whose_weight_was_used_without_a_call(part, use):
    def forward(self, x):
        return self.a(x) + use(self.part, x).detach().sum()

    profile = train(Calls(forward, a=linear(), part=part, idle=linear(8, 5)), batch())
    reasons = {each.name.split(".")[0]: each.reason for each in profile.unused_parameters}
    assert reasons["part"] in (NO_USE, NOT_IN_LOSS)
    assert reasons["idle"] == NEVER_RAN


def test_nor_is_one_that_ran_in_a_step_without_training():
    model = Calls(lambda self, x: self.a(x), a=linear(), probe=linear(8, 3))
    with flopsx.profile(model) as profiler:
        model.probe(batch())
        profiler.step()
        model(batch()).sum().backward()
        profiler.step()
    assert profiler.result().unused_parameters == (("probe.weight", 24, NO_USE, 0, 1),)


def test_a_module_whose_result_is_used_is_not_blamed_for_a_spare_parameter():
    model = Calls(lambda self, x: self.a(x), a=linear(), token=nn.Parameter(torch.ones(8)))
    ((name, _, reason, *_),) = train(model, batch()).unused_parameters
    assert (name, reason) == ("token", "its module ran, but this parameter had no part in the loss")


def checkpointed(reentrant):
    return Calls(
        lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=reentrant),
        a=linear(),
        b=nn.Linear(16, 2),
    )


def tied():
    model = Calls(lambda self, x: self.b(x), a=linear(), b=linear())
    model.b.weight = model.a.weight
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(linear().requires_grad_(False), linear(16, 2)),
        lambda: checkpointed(True),
        lambda: checkpointed(False),
        lambda: Calls(lambda self, x: self.a(x) + x @ self.b.weight.T, a=linear(), b=linear()),
        lambda: nn.TransformerEncoderLayer(8, 2, 16),
        lambda: nn.Sequential(linear(), nn.LazyLinear(2)),
        lambda: nn.Sequential(linear(), nn.utils.parametrizations.weight_norm(linear(16, 2))),
        tied,
    ],
)
def test_sound_models_raise_no_alarm(make):
    assert train(make(), batch()).unused_parameters == ()


def test_inference_a_teacher_and_functional_gradients_raise_no_alarm():
    student, teacher = linear(), linear()

    def distil():
        with torch.no_grad():
            target = teacher(batch())
        (student(batch()) - target).sum().backward()

    assert observe(distil).unused_parameters == ()
    assert observe(lambda: faulty()(batch())).unused_parameters == ()
    functional = observe(lambda: torch.autograd.grad(student(batch()).sum(), student.weight))
    assert functional.unused_parameters == ()


def test_accumulated_cleared_frozen_and_replaced_parameters_raise_no_alarm():
    model = nn.ModuleList([linear(), linear(), linear(), linear()])
    with flopsx.profile(model, unused_parameters="raise") as profiler:
        model[2].requires_grad_(False)
        model[3].weight = nn.Parameter(torch.ones(16, 8))
        for index in (0, 1, 3):
            model[index](batch()).sum().backward()
            model.zero_grad()
        profiler.step()
    assert profiler.result().unused_parameters == ()


def test_raise_acts_at_the_end_of_the_step_and_keeps_the_profile():
    model = faulty()
    with flopsx.profile(model, unused_parameters="raise") as profiler:
        model(batch()).sum().backward()
        with pytest.raises(RuntimeError, match=r"(?s)wasted\.weight.*find_unused_parameters=True"):
            profiler.step()
    assert (profiler.result().steps, len(profiler.result().unused_parameters)) == (1, 2)


def test_without_marked_steps_raise_acts_at_the_next_forward_or_at_the_stop():
    model = faulty()
    optimizer = torch.optim.SGD(model.parameters())
    with flopsx.profile(model, unused_parameters="raise"):
        model(batch()).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match=r"idle\.weight"):
            model(batch())
    with pytest.raises(RuntimeError, match=r"idle\.weight"):
        observe(lambda: model(batch()).sum().backward(), unused_parameters="raise")


def test_warn_speaks_once_and_ignore_never():
    model = faulty()

    def run(policy):
        with flopsx.profile(model, unused_parameters=policy) as profiler:
            for _ in range(3):
                model(batch()).sum().backward()
                profiler.step()
        return profiler.result().unused_parameters

    with pytest.warns(RuntimeWarning, match="freeze them") as caught:
        assert len(run("warn")) == 2
    assert len(caught) == 1
    assert run("ignore") == ()
    with pytest.raises(ValueError, match="unused_parameters must be one of"):
        run("shout")


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def branching():
    def forward(self, x, on):
        return self.b(self.a(x)) if on else self.a(x)

    return Calls(forward, a=linear(), b=linear(16, 2))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("sound_batches", [0, 1, 4, 5])
def test_raise_speaks_before_ddp_between_the_batches_of_a_step(sound_batches):
    model = DistributedDataParallel(branching())
    with flopsx.profile(model, unused_parameters="raise") as profiler:
        for index in range(sound_batches + 1):
            model(batch(), index < sound_batches).sum().backward()
            if index == 3:
                profiler.step()
        with pytest.raises(RuntimeError, match=r"(?s)flopsx.*b\.weight"):
            model(batch(), True)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("is_allowed", [True, False])
def test_batches_that_ddp_does_not_check_raise_no_alarm(is_allowed):
    model = DistributedDataParallel(branching(), find_unused_parameters=is_allowed)
    with flopsx.profile(model, unused_parameters="raise") as profiler:
        for _ in range(2):
            with contextlib.nullcontext() if is_allowed else model.no_sync():
                model(batch(), False).sum().backward()
            model(batch(), True).sum().backward()
            profiler.step()
    assert profiler.result().unused_parameters == ()
