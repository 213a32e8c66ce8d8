"""An op's family comes from its cost rule, and never from its name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flopsx
from tests.helpers import batch, linear, observe


def families(function):
    return {op.name: op.family for op in observe(function).ops}


def image():
    return torch.randn(1, 2, 4, 4)


def fused_adam():
    weight = nn.Parameter(batch())
    weight.grad = batch()
    torch.optim.Adam([weight], fused=True).step()


CASES = [
    ("mm", "product", lambda: batch() @ batch().T),
    ("addmm", "product", lambda: nn.Linear(8, 2)(batch())),
    ("bmm", "product", lambda: torch.bmm(image()[0], image()[0])),
    ("dot", "product", lambda: batch()[0] @ batch()[0]),
    ("convolution", "convolution", lambda: nn.Conv2d(2, 2, 3)(image())),
    ("convolution_backward", "convolution", lambda: nn.Conv2d(2, 2, 3)(image()).sum().backward()),
    (
        "_scaled_dot_product_flash_attention_for_cpu",
        "attention",
        lambda: F.scaled_dot_product_attention(image(), image(), image()),
    ),
    ("native_layer_norm", "normalization", lambda: F.layer_norm(batch(), [8])),
    ("native_batch_norm", "normalization", lambda: nn.BatchNorm2d(2)(image())),
    ("_softmax", "softmax", lambda: batch().softmax(1)),
    ("_log_softmax", "softmax", lambda: batch().log_softmax(1)),
    ("mse_loss", "loss", lambda: F.mse_loss(batch(), batch())),
    ("gelu", "pointwise", lambda: F.gelu(batch())),
    ("add_", "pointwise", lambda: batch().add_(1)),
    ("native_dropout", "dropout", lambda: torch.native_dropout(batch(), 0.5, True)),
    ("normal_", "random", batch),
    ("sum", "reduction", lambda: batch().sum()),
    ("topk", "sort", lambda: batch().topk(2)),
    ("gather", "indexing", lambda: batch().gather(1, torch.zeros(4, 1, dtype=torch.long))),
    ("cat", "copy", lambda: torch.cat([batch(), batch()])),
    ("fill_", "fill", lambda: batch().fill_(1)),
    ("avg_pool2d", "resampling", lambda: F.avg_pool2d(image(), 2)),
    ("linalg_qr", "linalg", lambda: torch.linalg.qr(batch())),
    ("_fused_adam_", "optimizer", fused_adam),
    # A part of each of these names suggests another family: "mm", "norm", "linear" and "max".
    ("cummax", "reduction", lambda: batch().cummax(0)),
    ("lgamma", "pointwise", lambda: batch().lgamma()),
    ("linalg_vector_norm", "reduction", lambda: torch.linalg.vector_norm(batch())),
    ("upsample_bilinear2d", "resampling", lambda: F.interpolate(image(), 8, mode="bilinear")),
    ("maximum", "pointwise", lambda: torch.maximum(batch(), batch())),
]


@pytest.mark.parametrize(("name", "family", "function"), CASES, ids=[case[0] for case in CASES])
def test_an_op_of_torch_has_the_family_of_its_work(name, family, function):
    assert families(function)[f"aten::{name}"] == family


@pytest.mark.parametrize("name", ["mm", "my_attention", "fast_convolution", "layer_norm"])
def test_a_custom_op_gets_no_family_from_its_name(name):
    @torch.library.custom_op(f"families::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert families(lambda: op(batch()))[f"families::{name}"] is None
    flopsx.register_formula(getattr(torch.ops.families, name), lambda *_, **__: 64)
    assert families(lambda: op(batch()))[f"families::{name}"] == "custom"


def test_a_declared_cost_has_its_own_family():
    with flopsx.profile() as profiler, flopsx.region("attention", macs=5):
        pass
    assert [(op.name, op.family) for op in profiler.result().ops] == [
        ("region::attention", "declared")
    ]


def test_the_meta_device_and_a_saved_file_have_the_family(tmp_path):
    with torch.device("meta"):
        flopsx.measure(linear(), batch()).save(tmp_path / "p.json")
    assert [(op.name, op.family) for op in flopsx.load(tmp_path / "p.json").ops] == [
        ("aten::mm", "product")
    ]
