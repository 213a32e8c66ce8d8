"""A product with a child's weight is the child's. `Linear(8, 16)` on 4 rows is 512 MACs."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import flopsx
from tests.helpers import Calls, macs, observe

USES = {
    "linear": lambda self, x: functional.linear(x, self.child.weight),
    "on the left": lambda self, x: self.child.weight @ x.T,
    "einsum": lambda self, x: torch.einsum("bi,oi->bo", x, self.child.weight),
    "in halves": lambda self, x: sum(x @ half.T for half in self.child.weight.chunk(2)),
    "forward()": lambda self, x: self.child.forward(x),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("use", USES)
def test_forward_and_backward_go_to_the_child(use, device):
    model = Calls(USES[use], child=nn.Linear(8, 16, bias=False)).to(device)
    x = torch.ones(4, 8, device=device, requires_grad=True)
    profile = observe(lambda: [model(x).sum().backward() for _ in range(2)], model)
    assert (macs(profile["child"]), profile["child"].calls) == ((1024, 2048, 0), 0)
    assert macs(profile[""].own) == (0, 0, 0)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), contextlib.nullcontext],
)
def test_in_every_mode(mode):
    model = Calls(USES["linear"], child=nn.Linear(8, 16, bias=False))
    with mode():
        assert observe(lambda: model(torch.ones(4, 8)), model)["child"].forward.macs == 512


def test_a_frozen_weight_takes_no_other_ops_backward():
    def forward(self, x):
        kept = self.own @ x.T
        functional.linear(x, self.child.weight)
        return kept

    model = Calls(forward, child=nn.Linear(8, 16).requires_grad_(False))
    model.own = nn.Parameter(torch.ones(2, 8))
    profile = observe(lambda: model(torch.ones(4, 8)).sum().backward(), model)
    assert (macs(profile["child"]), macs(profile[""].own)) == ((512, 0, 0), (64, 64, 0))


def test_own_weights_and_those_of_other_modules_stay():
    other = nn.Linear(8, 16)
    user = Calls(lambda self, x: x @ other.weight.T + x @ self.held[0].T, child=nn.Linear(8, 16))
    user.held = nn.ParameterList([torch.ones(16, 8)])
    model = Calls(lambda self, x: self.user(x), user=user, other=other)
    assert observe(lambda: model(torch.ones(4, 8)), model)["user"].own.forward.macs == 1024


@pytest.mark.parametrize("training", [True, False])
def test_the_output_projection_of_attention(training):
    model, x = nn.MultiheadAttention(16, 2, batch_first=True).train(training), torch.ones(1, 8, 16)
    with torch.set_grad_enabled(training):
        profile = observe(lambda: model(x, x, x, need_weights=False), model)
    assert profile["out_proj"].forward.macs == 8 * 16 * 16
    assert profile[""].forward.macs == 4 * 8 * 16 * 16 + 2 * 8 * 8 * 16


@pytest.mark.parametrize("training", [True, False])
def test_the_parts_of_an_encoder_layer(training):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).train(training)
    with torch.set_grad_enabled(training):
        profile = observe(lambda: model(torch.ones(1, 8, 16)), model)
    parts = ("self_attn", "self_attn.out_proj", "linear1", "linear2", "")
    assert [profile[name].forward.macs for name in parts] == [10_240, 2048, 4096, 4096, 18_432]


def test_mamba():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(
        vocab_size=32, hidden_size=16, state_size=4, num_hidden_layers=1, time_step_rank=2
    )
    model = transformers.MambaModel(config)
    profile = observe(lambda: model(torch.ones(1, 5, dtype=torch.long)), model)
    assert profile["layers.0.mixer.dt_proj"].forward.macs == 5 * 2 * 32


def fused_loss(in_forward, chunks, dtype):
    """Like the fused losses of libraries: in chunks of rows, and perhaps with a cast weight."""

    def gradients(x, weight):
        x, weight = x.to(dtype), weight.to(dtype)
        of_weight, of_x = torch.zeros_like(weight), []
        for rows in x.chunk(chunks):
            shares = rows.new_ones(len(rows), 16)
            of_weight.addmm_(shares.T, rows)
            of_x.append(shares @ weight)
        return torch.cat(of_x).float(), of_weight.float()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            loss = (x.to(dtype) @ weight.to(dtype).T).sum() + (x @ x.T).sum()
            ctx.save_for_backward(*(gradients(x, weight) if in_forward else (x, weight)))
            return loss

        @staticmethod
        def backward(ctx, _):
            return ctx.saved_tensors if in_forward else gradients(*ctx.saved_tensors)

    return Loss.apply


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("in_forward", [False, True])
def test_a_fused_loss_gives_both_gradients_to_the_head(in_forward, chunks, dtype):
    loss = fused_loss(in_forward, chunks, dtype)
    parts = {"table": nn.Embedding(16, 8), "head": nn.Linear(8, 16, bias=False)}
    model = Calls(lambda self, x: loss(self.table(x), self.head.weight), **parts)
    profile = observe(lambda: model(torch.arange(4)).backward(), model)
    assert macs(profile["head"]) == ((1536, 0, 0) if in_forward else (512, 1024, 0))
    assert macs(profile[""].own) == (4 * 8 * 4, 0, 0)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch lacks it")
@pytest.mark.parametrize(
    ("device", "dtype", "reduction", "products"),
    [
        ("cpu", torch.float32, "mean", 3),
        ("cpu", torch.bfloat16, "mean", 3),
        ("cpu", torch.float32, "none", 4),  # backward forms the logits again
        ("meta", torch.bfloat16, "mean", 3),
    ],
)
def test_torchs_chunked_linear_cross_entropy(device, dtype, reduction, products):
    def forward(self, x):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
        target = torch.zeros(4, dtype=torch.long, device=device)
        weight = self.head.weight
        return functional.linear_cross_entropy(
            x, weight, target, reduction=reduction, options=options
        )

    model = Calls(forward, head=nn.Linear(8, 16, bias=False)).to(device, dtype)
    x = torch.ones(4, 8, device=device, dtype=dtype, requires_grad=True)
    model(x)  # which defines the op
    profile = observe(lambda: model(x).sum().backward(), model)
    assert profile["head"].all_phases.macs == products * 512
    assert not profile.analysis.is_lower_bound


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("skip", [0, 1], ids=["before the profile", "in a skipped step"])
def test_backward_of_an_unobserved_forward(skip, is_frozen):
    model = nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2).requires_grad_(not is_frozen)
    )
    output = model(torch.ones(4, 8))
    with flopsx.profile(model, skip=skip) as profiler:
        if skip:
            output = model(torch.ones(4, 8))
            profiler.step()
        output.sum().backward()
    profile = profiler.result()
    assert [profile[name].backward.macs for name in "02"] == [512, 128 if is_frozen else 256]
    assert profile.total.own.backward.macs == 0
    assert any("forward was not observed" in note for note in profile.notes)
