"""The map holds however, and whenever, the model came to be compiled."""

import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import flopsx
from tests.compiled.common import (
    PRODUCT,
    assert_like_eager,
    caveat_kinds,
    fused,
    layer,
    mlp,
    own_macs,
    rows,
    trained,
)
from tests.helpers import Calls, linear, macs, observe

TRAINED = (PRODUCT, 2 * PRODUCT, 0)
NONE = (0, 0, 0)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_renamed_model_on_the_same_cache_entry_has_its_own_names(compiled_first):
    first = mlp()
    renamed = nn.Sequential(OrderedDict(up=layer(), squash=nn.Tanh(), down=layer()))
    torch.compile(first)(rows()).sum().backward()
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(renamed)
    if compiled_first:
        compiled(rows()).sum().backward()
    profile = trained(renamed, lambda: compiled(rows()).sum())
    assert (counters["inductor"]["fxgraph_cache_hit"], caveat_kinds(profile)) == (2, set())
    assert own_macs(profile) == {"": NONE, "up": TRAINED, "squash": NONE, "down": TRAINED}


def test_equal_blocks_share_a_graph_and_not_their_costs():
    model = nn.ModuleList(mlp() for _ in range(3))
    for block in model:
        block.compile()
    counters.clear()
    run = lambda blocks: nn.Sequential.forward(blocks, rows()).sum()  # noqa: E731
    profile = trained(model, lambda: run([model[0], model[1], model[1], model[2]]))
    for name, calls in (("0", 1), ("1", 2), ("2", 1)):
        assert macs(profile[f"{name}.2"]) == (calls * PRODUCT, calls * 2 * PRODUCT, 0)
        assert (profile[f"{name}.1"].calls, profile[f"{name}.1"].forward.flops) == (
            calls,
            calls * 512,
        )


def test_one_compiled_function_serves_several_modules():
    model = nn.ModuleList([mlp(), mlp(), nn.Tanh(), nn.Tanh()])
    apply = torch.compile(lambda block, x: block(x))
    profile = trained(model, lambda: apply(model[1], apply(model[0], rows())).sum())
    assert [macs(profile[name]) for name in ("0.0", "0.2", "1.0", "1.2")] == [TRAINED] * 4
    profile = observe(lambda: [apply(model[at], rows(grad=False)) for at in (2, 3, 3)], model)
    assert [profile[name].forward.flops for name in "23"] == [512, 1024]


def test_graph_breaks():
    def halves(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)

    model = nn.Sequential(mlp(), Calls(halves, first=mlp(), second=mlp()), mlp())
    eager = trained(model, lambda: model(rows()).sum())
    assert_like_eager(trained(model, lambda: torch.compile(model)(rows()).sum()), eager)


def test_dynamic_shapes_are_counted_at_each_calls_sizes():
    model = mlp()
    compiled = torch.compile(model, dynamic=True)
    profile = trained(model, lambda: sum(compiled(rows(count)).sum() for count in (16, 5, 16, 11)))
    assert macs(profile["0"]) == (48 * 1024, 2 * 48 * 1024, 0)
    tanh = profile["1"]
    assert (tanh.forward.flops, tanh.forward.bytes) == (48 * 32, 2 * 48 * 32 * 4)
    assert tanh.backward.flops == 3 * 48 * 32


def test_skipped_steps_count_nothing_and_a_live_result_is_up_to_date():
    model = mlp()
    compiled = torch.compile(model)
    with flopsx.profile(model, skip=1, every=2) as profiler:
        for _ in range(5):
            compiled(rows()).sum().backward()
            profiler.step()
        live = profiler.result()
    for profile in (live, profiler.result()):
        assert (profile.steps, profile["1"].calls, profile["1"].forward.flops) == (2, 2, 1024)


def test_threads_share_a_graph():
    model = mlp()
    compiled = torch.compile(model)
    compiled(rows())

    def run():
        threads = [
            threading.Thread(target=lambda: [compiled(rows()) for _ in range(20)]) for _ in range(3)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    profile = observe(run, model)
    assert [(op.calls, op.flops) for op in fused(profile)] == [(60, 60 * 512)]
    assert profile["2"].forward.macs == 60 * PRODUCT


def test_another_thread_runs_compiled_code_while_a_graph_is_mapped(monkeypatch):
    compiled, other, x = torch.compile(mlp()), torch.compile(torch.tanh, backend="eager"), rows()
    compiled(x), other(x)
    make_root, results = torch.fx.Tracer.create_args_for_root, []

    def while_tracing(*args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(other, x).exception())
        return make_root(*args, **kwargs)

    monkeypatch.setattr(torch.fx.Tracer, "create_args_for_root", while_tracing)
    observe(lambda: compiled(x))
    assert set(results) == {None}


def test_a_region_around_compiled_code_has_both_passes():
    model = mlp()

    def step():
        with flopsx.region("step"):
            torch.compile(model)(rows()).sum().backward()

    profile = observe(step, model)
    assert (macs(profile["step"]), macs(profile["0"])) == ((2 * PRODUCT, 4 * PRODUCT, 0), TRAINED)


def test_a_backward_pass_without_its_forward_says_so_and_the_next_step_is_whole():
    model = mlp()
    compiled = torch.compile(model)
    loss = compiled(rows()).sum()
    alone = observe(loss.backward, model)
    assert alone.total.backward.macs == 4 * PRODUCT
    assert "its forward pass was not observed" in " ".join(alone.notes)
    assert macs(trained(model, lambda: compiled(rows()).sum())["0"]) == TRAINED


@pytest.fixture
def rank_of_two():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def only_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=store)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("bucket_mb", [25, 1])
def test_ddp_whose_buckets_split_the_graph(only_rank, bucket_mb):
    wide = lambda: nn.Sequential(linear(32, 8192), linear(8192, 32))  # noqa: E731
    model = Calls(lambda self, x: self.inner(x), inner=nn.Sequential(wide(), mlp(), wide()))
    eager = trained(model, lambda: model(rows()).sum())
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb))
    for _ in range(2):
        assert_like_eager(trained(model, lambda: compiled(rows()).sum()), eager)


@pytest.mark.slow
def test_tensor_parallel_layers_have_their_local_products(rank_of_two):
    from torch.distributed.tensor import parallel

    model = mlp()
    styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, torch.distributed.init_device_mesh("cpu", (2,)), styles)
    profile = trained(model, lambda: torch.compile(model)(rows()).sum())
    assert [macs(profile[name]) for name in "02"] == [(PRODUCT // 2, PRODUCT, 0)] * 2
    assert (profile["1"].forward.flops, profile.uncounted) == (256, ())


@pytest.mark.parametrize("by_block", [True, False])
def test_fsdp2(rank_of_two, by_block):
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*(Calls(lambda self, x: self.inner(x), inner=mlp()) for _ in range(2)))
    eager = trained(model, lambda: model(rows()).sum())
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for block in model:
        if by_block:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    compiled = model if by_block else torch.compile(model)
    for _ in range(2):
        profile = trained(model, lambda: compiled(rows()).sum())
        assert own_macs(profile) == own_macs(eager)
        assert [node.calls for node in profile.modules] == [1] * 11
        assert {op.module for op in fused(profile)} == {"0.inner.1", "1.inner.1"}


def test_a_parameter_whose_result_is_detached_in_the_graph_is_unused():
    model = Calls(lambda self, x: self.used(x) + self.cut(x).detach(), used=layer(), cut=layer())
    profile = trained(model, lambda: torch.compile(model)(rows()).sum())
    assert [each.name for each in profile.unused_parameters] == ["cut.weight"]
