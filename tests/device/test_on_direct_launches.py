"""Kernels that bypass the dispatcher, as Triton's and those of pybind functions do, with events."""

import pytest
import torch
from torch import nn

import flopsx
from tests.device.common import batch, layer, ms, observe
from tests.helpers import Calls


def launching(sim, milliseconds, host_takes=0):
    return Calls(lambda _, x: (sim.launch_unseen(milliseconds), sim.host_takes(host_takes), x)[-1])


@pytest.mark.parametrize("steps", [1, 300])
@pytest.mark.parametrize("host_takes", [0, 1])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_the_module_that_launched_a_kernel_has_its_time(sim, position, host_takes, steps):
    sim.complete_late()
    sim.kernels_take(mm=60_000, tanh=100)
    modules, x = [nn.Tanh(), nn.Tanh()], batch(sim)
    modules.insert(position, launching(sim, 700, host_takes))
    model = nn.Sequential(*modules)
    with flopsx.profile(model, skip=1) as profiler:
        x @ x.T
        profiler.step()
        for _ in range(steps):
            model(x)
            profiler.step()
    profile = profiler.result()
    times = [profile[name].forward.device_seconds for name in "012"]
    wanted = [steps * (0.7 if at == position else 0.1) for at in range(3)]
    assert times == pytest.approx(wanted, abs=30e-6)  # the first event's latency is not known
    assert profile.analysis.is_lower_bound
    assert f"most of all in layer {position}" in profile.notes[0]


def test_a_parents_kernel_goes_to_no_child_and_to_no_op(sim):
    def forward(self, x):
        x.tanh(), sim.launch_unseen(7), x.tanh(), sim.launch_unseen(9)
        return self.out(x)

    model, x = Calls(forward, out=layer(sim)), batch(sim)
    with flopsx.profile(model) as profiler:
        for _ in range(3):
            model(x)
            profiler.step()
    profile = profiler.result()
    assert [op.device_seconds for op in profile.ops] == [ms(3 * 2), ms(3 * 4)]
    assert profile[""].own.forward.device_seconds == ms(3 * 18)


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("has_side_stream", [False, True])
def test_a_custom_backward_has_its_kernel(sim, every, has_side_stream):
    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda _, x: sim.launch_unseen(7) or torch.empty_like(x))
        backward = staticmethod(lambda _, gradient: sim.launch_unseen(9) or gradient)

    sim.complete_late()
    model, x = nn.Sequential(layer(sim), Calls(lambda _, x: Fused.apply(x))), batch(sim)
    with flopsx.profile(model, every=every) as profiler:
        for _ in range(4 * every):
            if has_side_stream:
                with sim.side_stream():
                    x.tanh()
            output = model(x)
            output.backward(torch.empty_like(output))
            profiler.step()
    profile = profiler.result()
    times = [getattr(profile[n], p).device_seconds for n in "01" for p in ("forward", "backward")]
    assert times == [ms(16), ms(16), ms(28), ms(36)]


def test_a_module_that_begins_to_launch_later_is_found(sim):
    is_late = []
    late = Calls(lambda _, x: (is_late and sim.launch_unseen(7), x)[1])
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(9)), late), batch(sim)
    with flopsx.profile(model) as profiler:
        for index in range(600):
            model(x)
            profiler.step()
            is_late[:] = [True]
            if index == 499:
                profiler.window()
    assert profiler.window()["9"].forward.device_seconds == ms(100 * 7)


def test_code_without_kernels_is_not_reported(sim):
    sim.complete_late()
    sim.launches_take(0.02, latency=0.005)
    model = nn.Sequential(layer(sim), Calls(lambda _, x: sim.idle(30) or x), nn.Tanh())
    profile = observe(sim, lambda: model(batch(sim)), model)
    assert (profile.caveats, profile["1"].forward.device_seconds) == ((), None)


@pytest.mark.parametrize(
    ("language", "options"),
    [
        ("C++", {}),
        ("Python", {}),
        ("Python", {"detail": "module"}),
        ("Python", {"timing": "kernels"}),
    ],
)
def test_a_custom_function_has_the_kernel_that_its_backward_launches(sim, language, options):
    class Launching(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, gradient: sim.launch_unseen(70) or gradient)

    def forward(_, x):
        return sim.launch_in_backward(x, 70) if language == "C++" else Launching.apply(x)

    model, x = nn.Sequential(nn.Tanh(), Calls(forward), nn.Tanh()), batch(sim, grad=True)
    profile = observe(sim, lambda: model(x).backward(batch(sim)), model, **options)
    assert [profile[name].backward.seconds for name in "012"] == [ms(2), ms(70), ms(2)]
