"""The layers and optimizers of bitsandbytes, on its CPU back end."""

import pytest
import torch
from torch import nn

from tests.helpers import macs, observe

pytestmark = pytest.mark.stacks
bnb = pytest.importorskip("bitsandbytes")

MACS = 6 * 128 * 64


def quantized(layer):
    return nn.Sequential(layer).to("cpu")


@pytest.mark.parametrize("nested", [False, True])
def test_a_4_bit_layer_multiplies_in_its_inputs_dtype(nested):
    options = {"compute_dtype": torch.bfloat16, "compress_statistics": nested, "quant_type": "nf4"}
    model = quantized(bnb.nn.Linear4bit(128, 64, **options))
    x = torch.randn(2, 3, 128, dtype=torch.bfloat16, requires_grad=True)
    profile = observe(lambda: model(x).sum().backward(), model)
    assert macs(profile["0"]) == (MACS, MACS, 0)  # the weight is frozen
    assert {op.dtype for op in profile.ops if op.macs} == {"bfloat16"}
    assert (profile["0"].params, profile.analysis.is_lower_bound) == (128 * 64 + 64, False)
    (forward,) = (op for op in profile.ops if op.macs and op.phase == "forward")
    if not nested:  # the input, the weight, a scale for each 64 weights, the bias and the result
        assert forward.bytes == 6 * 128 * 2 + 4096 + 128 * 4 + 64 * 2 + 6 * 64 * 2


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_an_8_bit_layer_multiplies_integers(threshold):
    layer = bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False, threshold=threshold)
    model = quantized(layer).eval()  # on a CPU, it trains in floating point
    x = torch.randn(6, 128, dtype=torch.float16)
    x[0, 5] = 9
    profile = observe(lambda: model(x.requires_grad_()).sum().backward(), model)
    assert macs(profile["0"]) == (MACS, MACS, 0)
    products = {op.phase: op.dtype for op in profile.ops if op.macs}
    assert products == {"forward": "int8", "backward": "float16"}
    assert not profile.analysis.is_lower_bound


@pytest.mark.parametrize(("name", "flops"), [("Adam32bit", 13), ("Adam8bit", 23)])
def test_an_optimizers_step(name, flops):
    model = nn.Linear(128, 64, bias=False)
    optimizer = getattr(bnb.optim, name)(model.parameters())
    model(torch.randn(6, 128)).sum().backward()
    optimizer.step()
    profile = observe(optimizer.step, model)
    (step,) = (op for op in profile.ops if op.family == "optimizer")
    assert (step.phase, step.flops) == ("optimizer", flops * 128 * 64)
    assert not profile.analysis.is_lower_bound
