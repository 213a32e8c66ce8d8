import io
import types

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import HAS_TORCHSCRIPT, Calls, batch, linear, needs_torchscript, observe


def total_of(model):
    return observe(lambda: None, model).total


def test_a_tied_parameter_counts_once():
    model = nn.Sequential(nn.Embedding(100, 16), linear(16, 100))
    model[1].weight = model[0].weight
    profile = flopsx.measure(model, input_shape=(3,))
    assert [node.params for node in (profile.total, *profile.modules)] == [1600] * 4


def test_total_trainable_and_bytes():
    total = total_of(nn.Sequential(linear().half().requires_grad_(False), nn.BatchNorm1d(16)))
    assert (total.params, total.trainable_params, total.param_bytes) == (160, 32, 256 + 128)


def test_a_lazy_module_counts_once_it_has_run():
    model = nn.Sequential(nn.LazyLinear(16, bias=False), nn.LazyBatchNorm1d())
    assert total_of(model).params == 0
    profile = observe(lambda: model(batch()), model)
    assert (profile["0"].type, profile["0"].forward.macs, profile[""].params) == (
        "Linear",
        512,
        160,
    )
    assert flopsx.measure(nn.LazyBatchNorm1d(), batch()).total.params == 16


def test_a_parametrized_module_counts_what_it_stores_and_the_work_of_making_its_weight():
    model = nn.utils.parametrizations.weight_norm(linear())
    profile = flopsx.measure(model, batch())
    assert (profile[""].params, profile[""].forward.macs) == (128 + 16, 512)
    assert profile["parametrizations.weight"].forward.flops == 3 * 128


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(8, 16), (4, 8)),
        (lambda: nn.LSTM(10, 20, 2, bidirectional=True), (5, 3, 10)),
        (lambda: nn.GRU(10, 20), (5, 3, 10)),
        (lambda: nn.LSTMCell(10, 20), (3, 10)),
        (lambda: nn.GRUCell(10, 20), (3, 10)),
    ],
)
def test_dynamic_quantization_changes_bytes_and_not_counts(make, shape):
    plain = nn.Sequential(make())
    packed = torch.ao.quantization.quantize_dynamic(plain)
    before, after = (flopsx.measure(model, torch.ones(shape)) for model in (plain, packed))
    assert (after.total.params, after.total.trainable_params) == (before.total.params, 0)
    assert after.total.param_bytes < before.total.param_bytes / 2
    assert (after.total.forward.macs, after.uncounted) == (before.total.forward.macs, ())
    assert observe(lambda: packed(torch.ones(shape))).uncounted == ()  # nor when found mid-run


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d"])
def test_quantized_convolutions(name):
    x = torch.ones(1, 4, *[6] * int(name[-2]))
    before = flopsx.measure(getattr(nn, name)(4, 8, 3), x).total
    quantized = torch.quantize_per_tensor(x, 1.0, 0, torch.quint8)
    after = flopsx.measure(getattr(torch.ao.nn.quantized, name)(4, 8, 3), quantized).total
    assert (after.params, after.forward.macs) == (before.params, before.forward.macs)


def test_four_bit_weights_count_as_the_weights_that_they_stand_for():
    class Params4bit(nn.Parameter):
        quant_state = types.SimpleNamespace(shape=(16, 8))

    nibbles = Calls(None, weight=Params4bit(torch.zeros(64, 1, dtype=torch.uint8), False))
    words = Calls(None, in_features=8, out_features=16)
    words.register_buffer("qweight", torch.zeros(1, 16, dtype=torch.int32))
    for model in (nibbles, words):
        assert (total_of(model).params, total_of(model).param_bytes) == (128, 64)


def test_active_parameters_leave_out_the_experts_that_a_token_skips():
    def block(**attributes):
        experts = nn.ModuleList(linear() for _ in range(8))
        return Calls(None, gate=linear(8, 8), experts=experts, **attributes)

    total = total_of(nn.Sequential(block(top_k=2), linear()))
    assert (total.params, total.active_params) == (64 + 9 * 128, 64 + 3 * 128)
    assert "all count as active" in " ".join(observe(lambda: None, block()).notes)


def eight():
    return nn.ModuleList(linear() for _ in range(8))


def stacked(*shape):
    return nn.Parameter(torch.ones(8, *shape))


@pytest.mark.parametrize(
    ("parts", "routed"),
    [
        (lambda: {"mlps": eight(), "num_experts": 8, "top_k": 2}, 8 * 128),
        (lambda: {"mlps": eight(), "top_k": 2, "shared_experts": eight()}, 8 * 128),
        (lambda: {"up": eight(), "down": eight(), "config": types.SimpleNamespace(k=2)}, 16 * 128),
        (lambda: {"w": stacked(4, 5), "b": stacked(5), "topk": 2, "mix": nn.Conv1d(8, 8, 3)}, 200),
        (lambda: {"ffn": Calls(None, w=stacked(4, 5)), "n_experts": 8, "k": 2}, 160),
        (lambda: {"experts": eight()[:4], "top_k": 2}, 4 * 128),  # the rest is on another rank
    ],
)
def test_experts_are_found_by_their_structure(parts, routed):
    model = Calls(None, router=linear(8, 8), **parts())
    profile = observe(lambda: None, model)
    params = sum(each.numel() for each in model.parameters())
    assert (profile.total.active_params, profile.notes) == (params - routed * 6 // 8, ())


def test_an_unknown_share_is_said_and_a_dense_model_has_none():
    (caveat,) = observe(lambda: None, Calls(None, router=linear(8, 8), mlps=eight())).caveats
    assert (caveat.kind, caveat.subject) == ("unrouted experts", "Calls")
    dense = observe(lambda: None, Calls(None, layers=eight(), head=linear(8, 8), top_k=2))
    assert (dense.total.active_params, dense.notes) == (8 * 128 + 64, ())


def test_a_mixture_is_not_routed_again_by_the_model_that_repeats_its_counts():
    blocks = (Calls(None, router=linear(8, 8), mlps=eight(), top_k=2) for _ in range(8))
    model = Calls(None, layers=nn.ModuleList(blocks), top_k=2, num_experts=8)
    assert total_of(model).active_params == 8 * (64 + 2 * 128)


@pytest.mark.parametrize(
    ("name", "sizes", "skipped"),
    [
        # Layers, times the experts that a token skips, times the size of an expert.
        ("mixtral", {}, 2 * 6 * 3 * 4096 * 14336),
        ("jetmoe", {}, 2 * 6 * (3 * 2048 * 5632 + 2 * 2048 * 2048)),
        ("qwen2_moe", {}, 2 * 56 * 3 * 2048 * 1408),
        ("deepseek_v3", {"first_k_dense_replace": 1}, 1 * 248 * 3 * 7168 * 2048),
        ("gpt_oss", {}, 2 * 124 * (3 * 2880 * 2880 + 3 * 2880)),
        ("llama4_text", {}, 2 * 15 * 3 * 5120 * 8192),
        ("switch_transformers", {}, 6 * 7 * 2 * 768 * 2048),
    ],
)
def test_the_mixtures_of_transformers(name, sizes, skipped):
    import transformers

    layers = {} if name == "switch_transformers" else {"num_hidden_layers": 2}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(name, **layers, **sizes)
        total = total_of(transformers.AutoModel.from_config(config))
    assert total.params - total.active_params == skipped


@pytest.mark.parametrize("given", [True, False])
def test_a_weight_that_is_parametrized_during_each_call_counts_once(given):
    """PEFT adapts fused experts in this way."""
    parametrize = nn.utils.parametrize

    def adapted(self, x):
        parametrize.register_parametrization(self.base_layer, "w", nn.Tanh())
        y = self.base_layer(x) + self.base_layer.w.sum()
        parametrize.remove_parametrizations(self.base_layer, "w", leave_parametrized=False)
        return y

    experts = Calls(adapted, base_layer=Calls(lambda self, x: x @ self.w[0], w=stacked(8, 5)))
    model = Calls(lambda self, x: self.experts(x), gate=linear(8, 8), experts=experts, top_k=2)
    profile = observe(lambda: [model(batch()) for _ in range(3)], model if given else None)
    assert (profile.total.params, profile.total.active_params) == (64 + 320, 64 + 80)
    assert profile.notes == ()


def test_a_short_lived_module_that_borrows_a_weight_adds_no_parameters():
    def forward(self, x):
        return Calls(lambda inner: x @ inner.weight.T, weight=self.layer.weight)()

    assert flopsx.measure(Calls(forward, layer=linear()), batch(), repeat=2).total.params == 128


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layout", "blocks", "stored"),
    [
        (torch.sparse_coo, None, 4 * 4 + 2 * 4 * 8),
        (torch.sparse_csr, None, 4 * 4 + (5 + 4) * 8),
        (torch.sparse_csc, None, 4 * 4 + (7 + 4) * 8),
        (torch.sparse_bsr, (2, 2), 8 * 4 + (3 + 2) * 8),
        (torch.sparse_bsc, (2, 2), 8 * 4 + (4 + 2) * 8),
    ],
)
def test_a_sparse_parameter_stores_its_values_and_indices(layout, blocks, stored):
    weight = nn.Parameter(torch.eye(4, 6).to_sparse(layout=layout, blocksize=blocks))
    total = total_of(Calls(None, weight=weight))
    assert (total.params, total.trainable_params, total.param_bytes) == (24, 24, stored)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("layout", "offsets"), [(torch.strided, 0), (torch.jagged, 3 * 8)])
def test_a_nested_parameter_has_no_padding(layout, offsets):
    rows = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(5, 4)], layout=layout)
    total = total_of(Calls(None, weight=nn.Parameter(rows)))
    assert (total.params, total.param_bytes) == (28, 28 * 4 + offsets)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onednn_weights():
    from torch.utils.mkldnn import to_mkldnn

    total = total_of(Calls(None, weight=nn.Parameter(torch.ones(16, 8).to_mkldnn())))
    assert (total.params, total.param_bytes) == (128, 512)
    total = total_of(to_mkldnn(nn.Sequential(nn.Linear(8, 16))))
    assert (total.params, total.param_bytes) == (144, 576)


def forms_of(model):
    """As it is, scripted, and scripted and loaded."""
    if not HAS_TORCHSCRIPT:
        return [model]
    scripted, file = torch.jit.script(model), io.BytesIO()
    torch.jit.save(scripted, file)
    return [model, scripted, torch.jit.load(io.BytesIO(file.getvalue()))]


@pytest.mark.filterwarnings("ignore")
def test_a_four_bit_table():
    table = nn.Embedding(10, 8)
    table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig_4bit
    table = torch.ao.nn.quantized.Embedding.from_float(table)
    scripted = [torch.jit.script(table)] if HAS_TORCHSCRIPT else []  # torch cannot load this one
    for total in map(total_of, [table, *scripted]):
        assert (total.params, total.param_bytes) == (80, 40)


def dynamic(layer, dtype=torch.qint8):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "weights", "biases", "bits"),
    [
        (lambda: dynamic(nn.Linear(8, 16)), 128, 16, 8),
        (lambda: dynamic(nn.Linear(8, 16), torch.float16), 128, 16, 16),
        (lambda: dynamic(nn.LSTM(4, 5)), 20 * 9, 40, 8),
        (lambda: dynamic(nn.GRU(4, 5), torch.float16), 15 * 9, 30, 16),
        (lambda: dynamic(nn.GRUCell(4, 5)), 15 * 9, 30, 8),
        (lambda: torch.ao.nn.quantized.Conv1d(3, 4, 3), 36, 4, 8),
        (lambda: torch.ao.nn.quantized.Conv3d(3, 4, 2), 96, 4, 8),
        (lambda: torch.ao.nn.quantized.Embedding(10, 8), 80, 0, 8),
    ],
)
def test_packed_weights_are_the_same_when_scripted_and_loaded(make, weights, biases, bits):
    for model in forms_of(make()):
        total = total_of(model)
        assert (total.params, total.param_bytes) == (
            weights + biases,
            weights * bits // 8 + 4 * biases,
        )


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_packed_weights_of_a_traced_layer():
    assert total_of(torch.jit.trace(dynamic(nn.Linear(8, 16)), batch())).params == 144


@pytest.mark.filterwarnings("ignore")
def test_packed_weights_of_a_subclass():
    class Mine(torch.ao.nn.quantized.Conv2d):
        pass

    assert total_of(Mine(3, 4, 3)).params == 108 + 4
