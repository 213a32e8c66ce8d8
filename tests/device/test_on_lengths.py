"""Packed sequences and grouped products whose lengths are in device memory."""

import contextlib
import warnings

import pytest
import torch

import flopsx
from tests.counting.kernels import stand_in
from tests.counting.masks import kept, offsets
from tests.device.common import observe

PER_SCORE = 2 * 2 * 8  # two products, two heads, a width of 8


class Packed:
    """The simulated device holds no data, so this keeps its offsets and makes its copies."""

    def __init__(self, sim, stack):
        self.device, self.copies, self.can_pin = sim.device(), [], True
        self._contents = {}
        key = self.key = "CUDA" if sim.kind == "cuda" else "PrivateUse1"
        self.forward, self.backward = (
            stack.enter_context(stand_in(f"_flash_attention_{name}", device=self.device, key=key))
            for name in ("forward", "backward")
        )
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("copy_", self._copy, key)
            library.impl("empty.memory_format", self._empty, "CPU")

    def _copy(self, target, source, non_blocking=False):
        self.copies.append(non_blocking)
        return target.copy_(self._contents[source])

    def _empty(self, size, dtype=None, pin_memory=False, **_):
        if pin_memory and not self.can_pin:
            raise RuntimeError("no pinned memory")
        strides = torch._prims_common.make_contiguous_strides_for(size)
        return torch.empty_strided(size, strides, dtype=dtype)

    def hold(self, values):
        tensor = torch.empty(len(values), dtype=torch.int32, device=self.device)
        self._contents[tensor] = torch.as_tensor(values, dtype=torch.int32)
        return tensor

    def arguments(self, lengths):
        starts = self.hold(offsets(lengths))
        x = torch.empty(sum(lengths), 2, 8, device=self.device)
        longest = dict.fromkeys(("max_q", "max_k"), max(lengths))
        return {
            "query": x,
            "key": x,
            "value": x,
            "cum_seq_q": starts,
            "cum_seq_k": starts,
            **longest,
        }


@pytest.fixture
def packed(sim):
    with contextlib.ExitStack() as stack:
        yield Packed(sim, stack)


def by_accuracy(profile):
    found = {}
    for op in profile.ops:
        found[op.accuracy] = found.get(op.accuracy, 0) + op.macs
    return found


def test_a_device_that_cannot_pin_memory_gets_an_upper_bound(sim, packed):
    packed.can_pin, packed.device = False, sim.device(1)  # no other test has pinned any for it
    given = packed.arguments([7, 2])
    assert by_accuracy(observe(sim, lambda: packed.forward(**given))) == {
        "upper bound": 63 * PER_SCORE
    }
    assert packed.copies == []


@pytest.mark.parametrize("late", [False, True])
def test_counts_are_exact_and_the_host_never_waits(sim, packed, late):
    batches = [[7, 2], [1, 8], [3, 3, 3]]
    given = [packed.arguments(lengths) | {"is_causal": True} for lengths in batches]
    if late:
        sim.complete_late()
        sim.launch_unseen(100)
    profile = observe(sim, lambda: [(packed.forward(**g), packed.backward(**g)) for g in given])
    lengths = [length for batch in batches for length in batch]
    scores = sum(n * n for n in lengths)
    masked = scores - sum(kept(n, n, at_end=True, after=0) for n in lengths)
    assert sorted((op.macs, op.masked_macs, op.calls, op.accuracy) for op in profile.ops) == [
        (scores * each, masked * each, calls, "exact")
        for each, calls in ((PER_SCORE // 2, 0), (PER_SCORE, 3), (2 * PER_SCORE, 3))
    ]
    assert packed.copies == [True] * 6


def test_nothing_is_copied_during_a_capture(sim, packed):
    given = packed.arguments([7, 2])

    def step():
        packed.forward(**given)
        with sim.capture():
            packed.forward(**given)

    assert by_accuracy(observe(sim, step)) == {"exact": 53 * PER_SCORE}
    assert len(packed.copies) == 1


def test_a_host_that_runs_too_far_ahead_gets_upper_bounds(sim, packed):
    # The offsets of each call take 0.8 MB, so two can wait. The first has landed by then.
    given = [packed.arguments([n, 1] + [0] * 200_000) for n in (2, 3, 4, 5, 6)]
    sim.complete_late()

    def step():
        packed.forward(**given[0])
        sim.launch_unseen(100)
        for each in given[1:]:
            packed.forward(**each)

    assert by_accuracy(observe(sim, step)) == {
        "exact": (5 + 10 + 17) * PER_SCORE,
        "upper bound": (6 * 5 + 7 * 6) * PER_SCORE,
    }


def test_lengths_that_are_lost_in_a_fault_give_an_upper_bound(sim, packed):
    given = packed.arguments([7, 2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with flopsx.profile() as profiler:
            packed.forward(**given)
            sim.fault()
        assert by_accuracy(profiler.result())["upper bound"] == 63 * PER_SCORE


@pytest.mark.parametrize("name", ["_grouped_mm", "_scaled_grouped_mm_v2"])
@pytest.mark.parametrize("is_lost", [False, True])
def test_the_offsets_of_a_grouped_product(sim, packed, name, is_lost):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=packed.device)

    given = {"self": empty(64, 16), "mat2": empty(4, 16, 32), "offs": packed.hold([8, 8, 24, 24])}
    if name.endswith("v2"):
        given["scale_a"] = [empty(0)]
    sim.complete_late()
    sim.launch_unseen(100)
    with stand_in(name, empty(64, 32), device=packed.device, key=packed.key) as call:
        with warnings.catch_warnings(), flopsx.profile() as profiler:
            warnings.simplefilter("ignore")
            call(**given)
            assert sim.count("synchronizations") == 0
            if is_lost:
                sim.fault()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (op,) = (op for op in profiler.result().ops if op.macs)
    rows, experts, accuracy = (64, 4, "upper bound") if is_lost else (24, 2, "exact")
    moved = 2 * (rows * (16 + 32) + experts * 16 * 32) + 4 * 4
    assert (op.macs, op.bytes, op.accuracy) == (rows * 16 * 32, moved, accuracy)
    assert packed.copies == [True]
