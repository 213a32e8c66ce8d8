"""What a fused kernel costs, and who pays for it."""

import re

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.compiled.common import (
    PRODUCT,
    assert_like_eager,
    fused,
    layer,
    mlp,
    own_macs,
    rows,
    trained,
)
from tests.helpers import Calls, macs, observe


def test_a_kernel_that_spans_modules_has_a_row_in_each_and_its_time_is_shared_by_bytes():
    model, x = nn.Sequential(nn.Tanh(), nn.ReLU()), rows(grad=False)
    profile = observe(lambda: torch.compile(model)(x), model)
    first, second = sorted(fused(profile), key=lambda op: op.module)
    assert first.name == second.name == "inductor::cpp_fused_relu_tanh_0"
    # The kernel reads and writes 512 floats once, where eager mode does so twice.
    assert [(op.module, op.calls, op.flops, op.bytes) for op in (first, second)] == [
        ("0", 1, 512, 2048),
        ("1", 1, 512, 2048),
    ]
    assert first.seconds == pytest.approx(second.seconds)
    for name in "01":
        assert profile[name].forward.shared_seconds == pytest.approx(first.seconds)


def test_shared_time_reaches_the_modules_when_ops_are_not_listed():
    model, x = nn.Sequential(nn.Tanh(), nn.ReLU()), rows(grad=False)
    profile = observe(lambda: torch.compile(model)(x), model, detail="module")
    first, second = (profile[name] for name in "01")
    assert (profile.ops, first.calls, first.forward.bytes) == ((), 1, None)
    assert first.forward.shared_seconds == first.forward.seconds > 0
    assert first.forward.seconds == pytest.approx(second.forward.seconds)


def test_a_kernel_of_one_module_is_not_shared():
    model = mlp()
    profile = trained(model, lambda: torch.compile(model)(rows()).sum())
    assert [(op.module, op.phase, op.flops, op.bytes) for op in fused(profile)] == [
        ("1", "forward", 512, 2 * 2048),
        ("1", "backward", 3 * 512, 3 * 2048),
    ]
    assert profile.total.all_phases.shared_seconds is None


def test_what_the_partitioner_computes_again_is_recompute():
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=mlp())
    profile = trained(model, lambda: torch.compile(model, fullgraph=True)(rows()).sum())
    assert macs(profile["inner.0"]) == (PRODUCT, 2 * PRODUCT, PRODUCT)
    assert macs(profile["inner.2"]) == (PRODUCT, 2 * PRODUCT, 0)  # no gradient needs its result
    assert profile["inner.1"].recompute.flops == 512


@pytest.mark.parametrize("is_top", [True, False])
def test_a_product_with_a_childs_weight_is_the_childs(is_top):
    user = Calls(lambda self, x: x @ self.child.weight.T @ self.held[0], child=layer())
    user.held = nn.ParameterList([torch.ones(32, 32)])
    model, name = (user, "") if is_top else (Calls(lambda self, x: self.user(x), user=user), "user")
    profile = trained(model, lambda: torch.compile(model)(rows()).sum())
    child = profile[f"{name}.child".lstrip(".")]
    assert macs(child) == macs(profile[name].own) == (PRODUCT, 2 * PRODUCT, 0)
    assert child.calls == 0


@pytest.mark.slow
def test_torchs_encoder_layer_has_eagers_macs():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), rows()[None]
    profile = trained(model, lambda: torch.compile(model)(x).sum())
    assert_like_eager(profile, trained(model, lambda: model(x).sum()))
    assert macs(profile["self_attn.out_proj"]) == (PRODUCT, 2 * PRODUCT, 0)


@torch.no_grad()
def test_a_product_that_is_spelled_out_in_a_kernel_keeps_its_macs():
    model = Calls(lambda self, x: self.dot(x), dot=Calls(lambda _, x: x[:, None] @ x[:, :, None]))
    profile = observe(lambda: torch.compile(model)(rows()), model)
    assert [(op.module, op.macs, op.flops) for op in fused(profile)] == [("dot", 512, 1024)]


@pytest.mark.slow
@torch.no_grad()
def test_max_autotune_templates_have_their_products():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), layer()).eval(), rows(grad=False)
    options = {"freezing": True, "max_autotune_gemm_backends": "CPP"}
    with config.patch(options):
        profile = observe(lambda: torch.compile(model, mode="max-autotune")(x), model)
    assert {op.module: op.macs for op in fused(profile) if op.macs} == {"0": PRODUCT, "2": PRODUCT}
    assert_like_eager(profile, observe(lambda: model(x), model))


@pytest.mark.slow
@torch.no_grad()
def test_frozen_weights_are_no_inputs_and_keep_their_modules():
    convolve = lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())  # noqa: E731
    model = nn.Sequential(convolve(), convolve(), nn.Flatten(), nn.Linear(64, 8)).eval()
    x = torch.randn(2, 4, 8, 8)
    with config.patch(freezing=True):
        profile = observe(lambda: torch.compile(model)(x), model)
    assert own_macs(profile) == own_macs(observe(lambda: model(x), model))


@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_attention_has_its_macs_in_its_module():
    attend = Calls(lambda _, *qkv: flex_attention(*qkv, score_mod=lambda score, *_: score * 2))
    model = Calls(lambda self, *qkv: self.attend(*qkv), attend=attend)
    qkv = [torch.randn(1, 2, 8, 16) for _ in range(3)]
    with config.patch({"cpp.vec_isa_ok": None}):
        profile = observe(lambda: torch.compile(model)(*qkv), model)
    assert own_macs(profile) == {"": (0, 0, 0), "attend": (2 * (2 * 8 * 8 * 16), 0, 0)}
    assert profile.uncounted == ()


@pytest.mark.parametrize("foreach", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_optimizer_is_the_optimizer_phase(foreach):
    model = layer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=foreach)
    model(rows()).sum().backward()
    optimizer.step()
    step = torch.compile(lambda: optimizer.step())
    with config.patch(fx_graph_cache=False, post_grad_custom_post_pass=(graphs := []).append):
        profile = observe(step, model)
    # The momentum is scaled and added to, and then scaled and taken from the weight. Releases of
    # torch spell that in three to five ops.
    (graph,) = graphs
    ops = [node for node in graph.nodes if re.search("add|mul", str(node.target))]
    assert 3 <= len(ops) <= 5
    assert profile.total.optimizer.flops == len(ops) * 1024
    assert profile.total.optimizer.bytes == 5 * 4096
    assert (profile.total.forward.flops, profile.total.optimizer.seconds > 0) == (0, True)


def test_diff_shows_what_compiling_gained_in_each_module(tmp_path, capsys):
    from flopsx.cli.main import main

    model, x = nn.Sequential(nn.Tanh(), nn.ReLU()), rows(grad=False)
    paths = [str(tmp_path / name) for name in ("eager.json", "compiled.json")]
    for path, run in zip(paths, (model, torch.compile(model)), strict=True):
        flopsx.measure(run, x).save(path)
    eager, compiled = map(flopsx.load, paths)
    assert [each["0"].forward.bytes for each in (eager, compiled)] == [4096, 2048]
    assert main(["diff", *paths]) == 0
    print(out := capsys.readouterr().out)
    assert "-50" in out
