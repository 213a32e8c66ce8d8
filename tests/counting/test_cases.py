"""Faults that FLOP counters are known for, each with its value worked out from the shapes."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear, macs, observe, train


def forward_macs(function):
    profile = observe(function)
    assert profile.uncounted == ()
    return profile.total.forward.macs


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(
    ("backend", "recomputed"), [(SDPBackend.MATH, 0), (SDPBackend.FLASH_ATTENTION, 2048)]
)
def test_attention_on_any_back_end(backend, recomputed, by_keyword):
    q, k, v = (torch.randn(1, 2, 8, 16, requires_grad=True) for _ in range(3))

    def run():
        output = attention(query=q, key=k, value=v) if by_keyword else attention(q, k, v)
        output.sum().backward()

    with sdpa_kernel(backend):
        assert macs(observe(run).total) == (4096, 8192, recomputed)


def test_grouped_query_attention():
    q, kv = torch.randn(1, 8, 8, 16), torch.randn(1, 2, 8, 16)
    assert forward_macs(lambda: attention(q, kv, kv, enable_gqa=True)) == 16_384


@pytest.mark.parametrize(("queries", "keys"), [(8, 8), (3, 8), (8, 3)])
def test_causal_attention_counts_as_dense_and_the_masked_share_is_stated(queries, keys):
    q, kv = torch.randn(1, 2, queries, 16), torch.randn(1, 2, keys, 16)
    profile = observe(lambda: attention(q, kv, kv, is_causal=True))
    masked = int(torch.ones(queries, keys).triu(1).sum())
    assert [(op.macs, op.masked_macs) for op in profile.ops] == [(64 * queries * keys, 64 * masked)]
    assert f"skip {masked / (queries * keys):.1%}" in " ".join(str(profile).split())


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_encoder_layer_on_either_path(training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).train(training)
    assert flopsx.measure(layer, input_shape=(1, 8, 16)).total.forward.macs == 18_432


@pytest.mark.parametrize("training", [True, False])
def test_multi_head_attention_on_either_path(training):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).train(training), torch.ones(3, 8, 16)
    assert flopsx.measure(layer, (x, x, x)).total.forward.macs == 3 * (4 * 2048 + 2048)


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (contextlib.nullcontext, "float32"),
        (torch.inference_mode, "float32"),
        (PassThrough, "float32"),
        (lambda: torch.autocast("cpu", torch.bfloat16), "bfloat16"),
    ],
)
def test_a_linear_layer_is_counted_once_in_any_mode(context, dtype):
    model, x = linear(), batch()
    with context():
        profile = observe(lambda: model(x))
    assert [(op.macs, op.dtype, op.calls) for op in profile.ops if op.macs] == [(512, dtype, 1)]
    assert profile.uncounted == ()


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (torch.vmap(torch.mm), [(3, 4, 8), (3, 8, 16)], 1536),
        (torch.matmul, [(4, 8), (8,)], 32),
        (torch.matmul, [(2, 1, 4, 8), (3, 8, 5)], 960),
        (torch.dot, [(8,), (8,)], 8),
        (torch.addr, [(4, 8), (4,), (8,)], 32),
        (torch.addbmm, [(4, 5), (3, 4, 8), (3, 8, 5)], 480),
        (torch.Tensor.addmm_, [(4, 5), (4, 8), (8, 5)], 160),
        (lambda a, b: torch.mm(a, b, out=torch.empty(0)), [(4, 8), (8, 5)], 160),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 4, 8), (2, 5, 8)], 320),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 8), (4, 8, 5)], 480),
        (lambda *m: torch.linalg.multi_dot(m), [(2, 8), (8, 4), (4, 3)], 64 + 24),
        (nn.functional.bilinear, [(4, 3), (4, 5), (7, 3, 5)], 4 * 7 * (3 * 5 + 5)),
        (lambda x, w: torch.conv_tbc(x, w, torch.ones(5)), [(9, 2, 4), (3, 4, 5)], 7 * 2 * 60),
        (torch.mm, [(0, 8), (8, 5)], 0),
    ],
)
def test_products(function, shapes, expected):
    operands = [torch.randn(shape) for shape in shapes]
    assert forward_macs(lambda: function(*operands)) == expected


def test_a_kernels_helper_threads_are_not_counted_again():
    a, b = torch.ones(64, 20, 30, dtype=torch.int64), torch.ones(64, 30, 20, dtype=torch.int64)
    x, weight = torch.ones(64, 3, 8, 8, dtype=torch.float64), torch.ones(4, 3, 3, 3).double()
    profile = observe(lambda: (a @ b, torch.conv2d(x, weight)))
    assert sorted(op.name for op in profile.ops) == ["aten::bmm", "aten::convolution"]


def test_an_lstm_plain_and_packed():
    lstm, x = nn.LSTM(10, 20), torch.randn(5, 3, 10)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2])
    assert forward_macs(lambda: lstm(x)) == 36_000
    assert forward_macs(lambda: lstm(packed)) == 24_000


@pytest.mark.parametrize(
    ("layer", "shape", "grad", "expected"),
    [
        (nn.ConvTranspose2d(4, 8, 2, stride=2), (1, 4, 8, 8), True, (8192, 16_384, 0)),
        (nn.Conv2d(3, 8, 3, padding=1), (1, 3, 8, 8), False, (13_824, 13_824, 0)),
        (nn.Conv2d(8, 8, 3, groups=8, padding=1), (2, 8, 6, 6), True, (5184, 10_368, 0)),
    ],
)
def test_convolutions(layer, shape, grad, expected):
    assert macs(train(layer, torch.randn(shape, requires_grad=grad)).total) == expected


def test_a_frozen_layer_with_an_adapter():
    model = Calls(
        lambda self, x: self.base(x) + self.adapter(x),
        base=linear().requires_grad_(False),
        adapter=nn.Sequential(linear(8, 2), linear(2, 16)),
    )
    profile = train(model, batch(grad=True))
    assert macs(profile.total) == (704, 896, 0)
    assert (profile.total.params, profile.total.trainable_params) == (176, 48)


def test_a_reentrant_checkpoint():
    layer = linear()
    profile = observe(lambda: checkpoint(layer, batch(True), use_reentrant=True).sum().backward())
    assert macs(profile.total) == (512, 1024, 512)


def test_the_meta_device_has_counts_and_no_times():
    profile = flopsx.measure(nn.Linear(768, 2304, False, "meta"), input_shape=(4096, 768))
    cost = profile.total.forward
    assert (cost.macs, cost.host_seconds, profile.wall_seconds) == (7_247_757_312, None, None)
    assert "not applicable" in str(profile)


def test_totals_past_64_bits_are_exact():
    a = torch.empty(2**22 + 1, 2**22 + 1, device="meta")
    total = observe(lambda: [a @ a for _ in range(3)]).total.forward
    assert (total.macs, total.flops) == (3 * (2**22 + 1) ** 3, 6 * (2**22 + 1) ** 3)


def test_contractions_are_broken_down_by_a_bounded_number_of_shapes():
    def decode(tokens):
        return observe(lambda: [torch.ones(1, 8) @ torch.ones(8, n) for n in range(1, tokens)])

    short, long = decode(50), decode(500)
    products = {op.shapes: op for op in long.ops if op.name == "aten::mm"}
    assert (len(products), len(long.ops)) == (17, len(short.ops))
    assert products[(1, 8), (8, 3)].macs == 24
    assert products[None].macs == 8 * sum(range(17, 500))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_operand_counts_its_stored_values(layout):
    sparse, dense = torch.eye(6).to_sparse(layout=layout), torch.ones(6, 5)
    assert forward_macs(lambda: sparse @ dense) == 6 * 5
    assert forward_macs(lambda: dense.T @ sparse) == 6 * 5
    assert forward_macs(lambda: torch.sparse.mm(sparse, dense)) == 6 * 5
    assert observe(lambda: sparse * 2).total.forward.flops == 6
    assert len(observe(lambda: sparse @ sparse).uncounted) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_inputs_count_their_real_lengths():
    parts = [torch.ones(3, 8), torch.ones(5, 8)]
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(parts, layout=layout)
        assert forward_macs(lambda nested=nested: linear()(nested)) == 8 * 128
    nested = torch.nested.nested_tensor(parts)
    assert forward_macs(lambda: nested.bmm(nested.transpose(1, 2))) == 8 * (9 + 25)

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    padding = torch.arange(8) >= torch.tensor([[8], [4]])
    profile = flopsx.measure(
        nn.TransformerEncoder(layer, 1).eval(),
        torch.ones(2, 8, 16),
        {"src_key_padding_mask": padding},
    )
    assert (profile.total.forward.macs, profile.uncounted) == (12 * 2048 + 32 * (64 + 16), ())


def test_a_complex_multiply_add_is_four_real_ones():
    a = torch.ones(4, 4, dtype=torch.complex64)
    assert forward_macs(lambda: a @ a) == 4 * 64
    assert observe(lambda: a + a).total.forward.flops == 2 * 16


def test_fake_tensors_are_not_counted_and_the_report_says_so():
    with torch._subclasses.FakeTensorMode():
        profile = observe(lambda: torch.ones(4, 8) @ torch.ones(8, 2))
    assert profile.total.forward.macs == 0
    assert "fake tensors" in str(profile)
