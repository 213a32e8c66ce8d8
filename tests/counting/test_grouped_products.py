"""Grouped products count the rows and the experts that their offsets name."""

import pytest
import torch

from flopsx.hardware.traits import fitted
from tests.counting.kernels import stand_in
from tests.helpers import observe

# Of 4 experts of 16 x 32, two share 24 of the 64 rows.
ENDS = [8, 8, 24, 24]
TOKENS, WEIGHT, OUTPUTS, OFFSETS = 24 * 16, 16 * 32, 24 * 32, 4 * 4


def ones(*shape, dtype=torch.bfloat16, **options):
    return torch.ones(shape, dtype=dtype, **options)


def ends(values=ENDS, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def products(function):
    ops = (op for op in observe(function).ops if "grouped" in op.name)
    return sorted((op.phase, op.macs, op.bytes, op.accuracy) for op in ops)


def test_forward_and_both_gradients():
    x, weights = ones(64, 16, requires_grad=True), ones(4, 16, 32, requires_grad=True)
    found = products(lambda: torch._grouped_mm(x, weights, ends()).backward(ones(64, 32)))
    reading, writing = (2 * (TOKENS + n * WEIGHT + OUTPUTS) + OFFSETS for n in (2, 4))
    assert found == [
        ("backward", 24 * WEIGHT, reading, "exact"),
        ("backward", 24 * WEIGHT, writing, "exact"),  # an idle expert's gradient is zeros
        ("forward", 24 * WEIGHT, reading, "exact"),
    ]


def test_experts_on_the_left():
    weights, x = ones(4, 32, 16), ones(16, 64)
    moved = 2 * (TOKENS + 2 * WEIGHT + OUTPUTS) + OFFSETS
    found = products(lambda: torch._grouped_mm(weights, x, ends()))
    assert found == [("forward", 24 * WEIGHT, moved, "exact")]


def test_calls_of_one_shape_each_count_their_own_rows():
    x, weights = ones(64, 16), ones(4, 16, 32)
    routings = [ends([0, 0, 0, rows]) for rows in (0, 8, 64, 8)]
    ((_, macs, _, _),) = products(lambda: [torch._grouped_mm(x, weights, e) for e in routings])
    assert macs == 80 * WEIGHT


@pytest.mark.parametrize("name", ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"])
def test_scales_are_read_with_their_operands(name):
    fp8, scales = {"dtype": torch.float8_e4m3fn}, [torch.ones(64), torch.ones(4, 32)]
    scale_a, scale_b = ([each] for each in scales) if name.endswith("v2") else scales
    given = {"self": ones(64, 16, **fp8), "mat2": ones(4, 16, 32, **fp8), "offs": ends()}
    with stand_in(name, ones(64, 32), device="cpu", key="CPU") as call:
        found = products(lambda: call(**given, scale_a=scale_a, scale_b=scale_b))
    moved = TOKENS + 2 * WEIGHT + 2 * OUTPUTS + OFFSETS + 4 * (24 + 2 * 32)
    assert found == [("forward", 24 * WEIGHT, moved, "exact")]


@pytest.mark.parametrize(("rows", "experts"), [(2, 2), (64, 4)])
def test_on_the_meta_device_the_rows_bound_the_experts(rows, experts):
    x, weights = ones(rows, 16, device="meta"), ones(4, 16, 32, device="meta")
    moved = 2 * (rows * (16 + 32) + experts * WEIGHT) + OFFSETS
    found = products(lambda: torch._grouped_mm(x, weights, ends(device="meta")))
    assert found == [("forward", rows * WEIGHT, moved, "upper bound")]


@pytest.mark.parametrize("rows", [128, 4096])
def test_a_prediction_pads_the_rows_of_each_expert(rows):
    x, weights = ones(rows, 4096, device="meta"), ones(4, 4096, 4096, device="meta")
    offsets = ends(device="meta")
    profile = observe(lambda: torch._grouped_mm(x, weights, offsets))
    predicted = profile.with_peaks("bf16=1G,bandwidth=1e18").analysis.predicted_seconds
    traits = fitted("average")
    padded = rows + 4 * traits.expert_tile / 2
    assert predicted == pytest.approx(2 * padded * 4096**2 / (traits.expert_share * 1e9), rel=1e-3)
