"""Inductor's Triton code, whose launches go to the simulated device, with and without graphs.

The model's two products take 4 ms each, and the kernel of the two modules between them takes 2.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._inductor.output_code import CompiledFxGraph

import flopsx
from tests.compiled.common import PRODUCT, layer, rows
from tests.compiled.triton_code import triton_code
from tests.device.common import ms
from tests.helpers import assert_consistent

pytestmark = pytest.mark.parametrize("timing", ["events", "kernels"])


@pytest.fixture
def compile_for_device(sim, capture, monkeypatch):
    """With `graphs`, a first call warms up, a second is captured, and all but the first replay."""

    def mm(left, right, out):
        torch.mm(*(torch.empty(each.shape, device=sim.device()) for each in (left, right)))

    def graphed(function):
        kept = SimpleNamespace(results=None, graph=None)

        def call(inputs):
            if kept.results is None:
                kept.results = function(inputs)
            else:
                kept.graph = kept.graph or capture(lambda: function(inputs))
                kept.graph.replay()
            return [each.detach() for each in kept.results]

        return call

    def compile(model, graphs=False):
        finish = CompiledFxGraph.post_compile

        def post_compile(graph, *args):
            finish(graph, *args)
            graph.device_types = {sim.kind}
            graph.compiled_fn_runner.call.__globals__["extern_kernels"] = SimpleNamespace(mm=mm)
            if graphs:
                graph.fx_kwargs = graph.fx_kwargs | {"cudagraphs": True}
                graph.current_callable = graphed(graph.current_callable)

        monkeypatch.setattr(CompiledFxGraph, "post_compile", post_compile)
        return torch.compile(model)

    torch.compiler.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()
    with triton_code(lambda name: sim.launch_unseen(2, name)):
        yield compile


@pytest.fixture
def model():
    return nn.Sequential(layer(), nn.Tanh(), nn.ReLU(), layer())


def run(compiled, model, steps, backward=False, **options):
    x = rows(grad=backward)
    with flopsx.profile(model, **options) as profiler, torch.set_grad_enabled(backward):
        for _ in range(steps):
            output = compiled(x)
            if backward:
                torch.autograd.grad(output, x, torch.empty_like(output))
            profiler.step()
    assert_consistent(profile := profiler.result())
    return profile


def assert_counts(profile, calls):
    costs = [(node.calls, node.forward.macs, node.forward.bytes) for node in profile.modules[1:]]
    product, half = (calls, calls * PRODUCT, calls * 8192), (calls, 0, calls * 2048)
    assert (costs, profile.uncounted) == ([product, half, half, product], ())


def seconds(profile, phase="forward"):
    return [getattr(profile[name], phase).seconds for name in "0123"]


def test_a_kernels_time_on_the_device_is_shared(compile_for_device, model, timing):
    profile = run(compile_for_device(model), model, 1, timing=timing)
    assert_counts(profile, 1)
    assert seconds(profile) == [ms(4), ms(1), ms(1), ms(4)]
    assert profile.total.forward.shared_seconds == ms(2)


@pytest.mark.parametrize("skip", [0, 2])
def test_each_replay_counts_the_kernels_by_module(compile_for_device, model, timing, skip):
    profile = run(compile_for_device(model, graphs=True), model, skip + 3, skip=skip, timing=timing)
    assert_counts(profile, 3)
    assert profile.total.forward.seconds == ms(30)
    if timing == "kernels":
        assert seconds(profile) == [ms(12), ms(3), ms(3), ms(12)]


def test_a_backward_graph_that_was_captured_in_a_skipped_step(compile_for_device, model, timing):
    profile = run(compile_for_device(model, graphs=True), model, 4, True, skip=2, timing=timing)
    assert [profile[name].backward.macs for name in "0123"] == [4 * PRODUCT, 0, 0, 4 * PRODUCT]
    assert profile["1"].backward.flops == 2 * 3 * 512
    assert (profile.total.backward + profile.total.recompute).seconds == ms(2 * (4 * 4 + 2))
    if timing == "kernels":
        assert seconds(profile, "backward")[::3] == [ms(16), ms(16)]
        assert profile[""].own.backward.kernel_seconds in (None, 0)


def test_a_graph_from_before_the_profile_is_counted_by_its_code(compile_for_device, model, timing):
    compiled = compile_for_device(model, graphs=True)
    with torch.no_grad():
        compiled(rows(grad=False)), compiled(rows(grad=False))
    profile = run(compiled, model, 2, timing=timing)
    assert_counts(profile, 2)
    assert (profile.total.forward.seconds, profile.analysis.is_lower_bound) == (ms(20), False)
    assert "counted by module, but their time is charged to graph::replay" in " ".join(
        profile.notes
    )


@torch.no_grad()
def test_compiled_code_in_a_graph_of_the_users_own(compile_for_device, capture, model, timing):
    compiled, x = compile_for_device(model), rows(grad=False)
    compiled(x)
    with flopsx.profile(model, timing=timing) as profiler:
        graph = capture(lambda: compiled(x))
        graph.replay(), graph.replay()
    assert_counts(profiler.result(), 2)
