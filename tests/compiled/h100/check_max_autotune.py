"""The ways in which Inductor may run a product, and the time of a kernel that has one."""

import pytest
import torch
from torch import nn

from tests.compiled.common import fused
from tests.compiled.h100 import card
from tests.compiled.h100.common import (
    AUTOTUNE,
    count_templates,
    macs_by_kernel,
    on_card,
    products_of,
    profiled,
    training,
)
from tests.helpers import Calls, linear, observe


def mlp(*widths):
    return on_card(nn.Sequential(linear(*widths[:2]), nn.GELU(), linear(*widths[1:])))


def trained(model, *inputs, **options):
    return profiled(model, lambda: torch.compile(model, **options)(*inputs))


def test_templates_have_their_products_forward_and_backward(monkeypatch):
    launched = count_templates(monkeypatch)
    profile = trained(mlp(256, 512, 128), card.tensor(64, 256, grad=True), mode=AUTOTUNE)
    assert products_of(profile) == {"0": training(64 * 256 * 512), "2": training(64 * 512 * 128)}
    assert macs_by_kernel(profile) == launched


@pytest.mark.parametrize("detail", ["op", "module"])
@torch.no_grad()
def test_an_epilogue_has_little_of_its_templates_time(detail):
    model, x = on_card(nn.Sequential(linear(1024, 4096), nn.ReLU())), card.tensor(8192, 1024)
    profile = observe(lambda: torch.compile(model, mode=AUTOTUNE)(x), model, detail=detail)
    product, relu = (profile[name].forward for name in "01")
    # Each element takes 1024 MACs on tensor cores, and one FLOP at a fifth of their rate.
    assert relu.shared_seconds / product.shared_seconds == pytest.approx(5 / 1024)
    if detail == "op":
        assert (product.bytes, relu.bytes) == (2 * (8192 * 1024 + 1024 * 4096 + 8192 * 4096), 0)


@torch.no_grad()
def test_an_epilogue_that_reads_much_has_its_share_of_a_small_product():
    scale = Calls(lambda self, x: x * self.mask, mask=nn.Parameter(torch.empty(4096, 4096)))
    model, x = on_card(nn.Sequential(linear(16, 4096), scale)), card.tensor(4096, 16)
    profile = observe(lambda: torch.compile(model, mode=AUTOTUNE)(x), model)
    product, mask = (profile[name].forward for name in "01")
    assert (product.bytes, mask.bytes) == (2 * 4096 * (16 + 16 + 4096), 2 * 4096 * 4096)
    assert mask.seconds / product.seconds == pytest.approx(mask.bytes / product.bytes, rel=1e-3)


@pytest.mark.parametrize("is_global", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_product_with_one_row_is_a_reduction_with_the_kernels_time(is_global):
    model, x, options = mlp(256, 512, 128), card.tensor(1, 256), {"coordinate_descent_tuning": True}
    compiled = torch.compile(model, options=None if is_global else options)
    with torch._inductor.config.patch(options if is_global else {}):
        compiled(x)
    profile = profiled(model, lambda: compiled(x), trains=False)
    assert products_of(profile) == {"0": (256 * 512, 0, 0), "2": (512 * 128, 0, 0)}
    assert all(op.name.startswith("inductor::triton_") for op in profile.ops if op.macs)
    # The GELU is fused into a kernel that reads a weight of over a hundred times its size.
    assert 0 < profile["1"].forward.seconds < profile.total.forward.shared_seconds / 20


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its bmm cannot run on fake tensors")
def test_a_long_sum_that_is_split_is_counted_once(monkeypatch):
    def split(choices):
        return next((each for each in choices if "decompose_k" in each.name), choices[0])

    monkeypatch.setattr(card, "choose", split)
    profile = trained(mlp(32, 16, 24), card.tensor(8192, 32, grad=True), mode=AUTOTUNE)
    assert products_of(profile) == {"0": training(8192 * 32 * 16), "2": training(8192 * 16 * 24)}
    split_in = [op.module for op in fused(profile) if "decompose_k" in op.name]
    assert sorted(split_in) == ["0", "2"]  # the gradients of the two weights


@pytest.mark.parametrize(
    ("choice", "width"),
    [
        (0, 64),  # cuBLAS, twice in one op
        pytest.param(-1, 64, marks=pytest.mark.slow),  # one template
        pytest.param(-1, 16, marks=pytest.mark.slow),  # two templates, since the sizes differ
    ],
)
def test_two_products_that_are_added_keep_their_modules(monkeypatch, choice, width):
    monkeypatch.setattr(card, "choose", lambda choices: choices[choice])
    parts = {"a": linear(64, 48), "b": linear(width, 48), "c": linear(48, 16)}
    model = on_card(Calls(lambda self, x, y: self.c(self.a(x) + self.b(y)), **parts))
    inputs = card.tensor(32, 64, grad=True), card.tensor(32, width, grad=True)
    profile = trained(model, *inputs, mode=AUTOTUNE)
    sizes = {"a": 64 * 48, "b": width * 48, "c": 48 * 16}
    assert products_of(profile) == {name: training(32 * size) for name, size in sizes.items()}
    assert profile[""].own.forward.flops == 32 * 48


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"post_grad_fusion_options": {"decompose_mm_pass": {}}},
        {"triton.native_matmul": True},
        {"max_autotune": True, "triton.enable_persistent_tma_matmul": True},
    ],
)
def test_other_ways_to_run_a_product(monkeypatch, options):
    monkeypatch.setattr(card, "choose", lambda each: max(each, key=lambda x: "tma" in x.name))
    profile = trained(mlp(16, 24, 16), card.tensor(20480, 16, grad=True), options=options)
    assert products_of(profile) == dict.fromkeys("02", training(20480 * 16 * 24))
    assert any(op.macs for op in fused(profile))


@pytest.mark.slow
@torch.no_grad()
def test_a_convolutions_template_has_its_macs_though_it_reads_a_copy_of_the_weight():
    model = on_card(nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3)))
    x = card.tensor(2, 64, 10, 10)
    profile = profiled(model, lambda: torch.compile(model, mode=AUTOTUNE)(x), trains=False)
    found = {op.module: op.macs for op in fused(profile) if op.macs and "triton_tem" in op.name}
    assert found == {"0": 2 * 8 * 8 * 64 * 64 * 9, "2": 2 * 6 * 6 * 128 * 64 * 9}
