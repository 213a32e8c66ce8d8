"""An accelerator's allocations, which are heard through the slot that torch.profiler uses."""

import concurrent.futures
import ctypes
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import flopsx
from tests.building import compile_against_torch
from tests.device.common import batch, layer
from tests.helpers import Calls
from tests.memory.allocator import bytes_by_kind, checked, follow, recorded_peak, torch_profiler


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(compile_against_torch(Path(__file__).with_name("caching_allocator.cpp")))


@pytest.fixture
def caching(sim, library):
    gc.collect()
    library.caching_install(sim.kind == "cuda")
    library.caching_take_peak()
    yield library
    library.caching_remove()


def allocating(sim):
    """Its op is what tells flopsx which device does the work."""
    return Calls(lambda _, size, index=0: torch.empty(size // 4, device=sim.device(index)).fill_(0))


def test_training_has_the_allocators_peak(sim, caching):
    model, x = nn.Sequential(layer(sim), nn.Tanh()), batch(sim)
    profile = follow(lambda: model(x).sum().backward(), model, steps=2)
    memory = profile.memory
    assert (memory.peak_bytes, memory.device) == (caching.caching_take_peak(), f"{sim.kind}:0")
    assert (memory.peak_phase, memory.reserved_bytes) == ("backward", 2**20)
    assert (
        bytes_by_kind(profile).items()
        >= {"parameters": 512, "gradients": 512, "before": 512}.items()
    )
    assert [profile[name].memory.activation_bytes for name in "01"] == [0, 512]
    assert "The allocator reserved" in " ".join(str(profile).split())
    assert sim.count("synchronizations") <= 2  # for the result


def test_what_was_there_before_may_be_freed(sim, caching):
    model = allocating(sim)
    old = [model(4096)]
    profile = follow(lambda: (old.clear(), model(1024)), model)
    assert bytes_by_kind(profile) == {"before": 4096}


def test_the_device_with_the_highest_peak_is_the_main_one(sim, caching):
    model = allocating(sim)
    memory = follow(lambda: (model(1024), model(2048, 1)), model).memory
    assert (memory.device, memory.peak_bytes) == (f"{sim.kind}:1", 2048)


def test_out_of_memory(sim, caching):
    model = allocating(sim)
    with pytest.raises(torch.OutOfMemoryError), flopsx.profile(model, memory=True) as profiler:
        [model(1024), model(2**31)]
    failure = profiler.result().memory.out_of_memory
    assert (failure.requested_bytes, failure.module, failure.holders) == (2**31, "", (("", 1024),))


@pytest.mark.parametrize("order", ["ABba", "ABab", "BAab", "BAba"])
@pytest.mark.parametrize("sizes", [(1024, 512, 2048), (512, 2048, 1024), (2048, 512, 1024)])
def test_beside_torch_profiler_in_any_order(sim, caching, order, sizes):
    model = allocating(sim)
    ours, theirs = flopsx.profile(model, memory=True), torch_profiler()
    actions = {"A": ours.start, "a": ours.stop, "B": theirs.start, "b": theirs.stop}
    for action, size in zip(order, [*sizes, 8192], strict=True):
        actions[action]()
        model(size)
    assert ours.result().memory.peak_bytes == max(sizes[order.index("A") : order.index("a")])
    assert recorded_peak(theirs) == max(sizes[order.index("B") : order.index("b")])
    assert not torch.autograd._profiler_enabled()


def test_a_thread_is_followed_and_can_use_torch_profiler_afterwards(sim, caching):
    def use_theirs():
        with torch_profiler() as theirs:
            model(512)
        return recorded_peak(theirs)

    model = allocating(sim)
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        profile = follow(lambda: worker.submit(model, 4096).result(), model)
        assert worker.submit(use_theirs).result() == 512
    assert profile[""].memory.at_peak_bytes == 4096


def test_the_parts_add_up_after_a_free_that_was_not_heard(sim, caching):
    model = allocating(sim)
    with flopsx.profile(model, memory=True) as profiler:
        kept = [model(1024)]
        with concurrent.futures.ThreadPoolExecutor(1) as worker:
            worker.submit(kept.clear).result()
        model(4096)
    assert checked(profiler.result()).memory.peak_bytes == 4096


def test_an_allocator_that_reports_nothing(sim):
    model, x = layer(sim), batch(sim)
    with flopsx.profile(model, memory=True) as profiler:
        model(x)
    assert profiler.result().memory is None
    assert "no memory" in [each.kind for each in profiler.result().caveats]
