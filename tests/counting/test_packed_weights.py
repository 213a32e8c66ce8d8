"""Ops whose weights lie in packed objects read those weights, and FBGEMM's old ops are seen."""

import contextlib

import pytest
import torch
from torch import nn

from tests.helpers import observe

pytestmark = pytest.mark.filterwarnings("ignore")
needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="this torch has no FBGEMM"
)
X, STATE = torch.ones(2, 16), torch.ones(2, 32)


def product(function):
    profile = observe(function)
    assert not profile.analysis.is_lower_bound
    (op,) = (op for op in profile.ops if op.macs)
    return op


@needs_fbgemm
@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
@pytest.mark.parametrize(
    ("layer", "weights", "others"),
    [
        # `others` are the floats of the inputs, states, separate biases and outputs, for two rows.
        (nn.Linear(16, 32), 16 * 32, 32 + 64),
        (nn.RNNCell(16, 32), 48 * 32, 32 + 64 + 2 * 32 + 64),
        (nn.GRUCell(16, 32), 3 * 48 * 32, 32 + 64 + 2 * 96 + 64),
        (nn.LSTMCell(16, 32), 4 * 48 * 32, 32 + 128 + 2 * 128 + 128),
        (nn.GRU(16, 32), 3 * 48 * 32, 32 + 32 + 64 + 32),
        (nn.LSTM(16, 32, 2, bidirectional=True), 2 * 4 * (48 + 96) * 32, 32 + 256 + 128 + 256),
    ],
)
def test_dynamic_layers(layer, weights, others, dtype, width):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)
    x = X[:, None] if isinstance(layer, nn.RNNBase) else X
    op = product(lambda: model(x))
    assert (op.macs, op.bytes) == (2 * weights, width * weights + 4 * others)


def test_static_layers():
    linear, convolution = (
        torch.ao.nn.quantized.Linear(16, 32),
        torch.ao.nn.quantized.Conv1d(2, 4, 3),
    )
    x = torch.quantize_per_tensor(X[None], 1.0, 0, torch.quint8)
    assert product(lambda: linear(x)).bytes == 32 + 16 * 32 + 64
    assert product(lambda: convolution(x)).bytes == 32 + 4 * 2 * 3 + 4 * 14


def int8_weight(rows, columns):
    weight, offsets, scale, zero = torch.fbgemm_linear_quantize_weight(torch.ones(rows, columns))
    return weight, torch.fbgemm_pack_quantized_matrix(weight), offsets, scale, zero


@needs_fbgemm
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("suffix", ["", "_fp32_activation"])
@pytest.mark.parametrize("kind", ["int8", "fp16"])
def test_deprecated_linear_ops(kind, suffix, mode):
    function = getattr(torch, f"fbgemm_linear_{kind}_weight{suffix}")
    with mode():
        if kind == "int8":
            weight, stored = int8_weight(32, 16), 16 * 32 + 4 * 32  # with its column offsets
        else:
            weight, stored = [torch.fbgemm_pack_gemm_matrix_fp16(torch.ones(32, 16))], 2 * 16 * 32
        arguments, results = (X.clone(), *weight, torch.zeros(32)), []
        op = product(lambda: results.append(function(*arguments)))
    assert (op.calls, op.macs, op.bytes) == (1, 2 * 16 * 32, stored + 4 * (32 + 32 + 64))
    assert torch.allclose(results[0], torch.full((2, 32), 16.0), rtol=0.02)


@needs_fbgemm
@pytest.mark.parametrize(
    ("cell", "gates"), [("lstm", 4), ("gru", 3), ("rnn_relu", 1), ("rnn_tanh", 1)]
)
def test_deprecated_cells(cell, gates):
    weights, *rest = zip(int8_weight(gates * 32, 16), int8_weight(gates * 32, 32), strict=True)
    state, bias = [STATE, STATE] if cell == "lstm" else STATE, torch.zeros(gates * 32)
    arguments = (X, state, *weights, bias, bias, *(each for pair in rest for each in pair))
    op = product(lambda: getattr(torch, f"quantized_{cell}_cell")(*arguments))
    assert (op.macs, op.family) == (2 * gates * 48 * 32, "recurrent")
