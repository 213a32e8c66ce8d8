"""The check that each matrix multiplication has one generated call, and the families of calls."""

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn.attention.flex_attention import flex_attention

from flopsx.capture.compile.graph import analysis
from tests.compiled.common import PRODUCT, caveat_kinds, layer, mlp, rows
from tests.helpers import Calls, observe


@pytest.fixture
def fused_families(monkeypatch):
    """The families of the fused ops in the graphs that are planned during the test."""
    families, build = [], analysis.GraphAnalysis.__init__

    def build_and_note(self, *args):
        build(self, *args)
        families.extend(call.family for call in self.generated_calls if call.is_fused)

    monkeypatch.setattr(analysis.GraphAnalysis, "__init__", build_and_note)
    return families


# With a Tanh, a fused op could take the unmatched node and count it a second time.
@pytest.mark.parametrize(("make", "products"), [(mlp, 2), (lambda: nn.Sequential(layer()), 1)])
@torch.no_grad()
def test_an_unmatched_matrix_multiplication_gives_a_caveat_and_is_counted_once(
    monkeypatch, make, products
):
    # Act as if Inductor had lowered a node to a call of an op with another name.
    listing = analysis.Listing
    renamed = lambda text: listing(text.replace("aten.mm.default", "aten._int_mm.default"))  # noqa: E731
    monkeypatch.setattr(analysis, "Listing", renamed)
    model = make()
    profile = observe(lambda: torch.compile(model)(rows(grad=False)), model)
    assert caveat_kinds(profile) == {"compiled code"}
    assert "_int_mm could not be matched to one generated call" in " ".join(profile.notes)
    assert profile.total.forward.macs == profile[""].own.forward.macs == products * PRODUCT


@torch.no_grad()
def test_a_matrix_multiplication_of_an_empty_batch_needs_no_call():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    profile = observe(lambda: torch.compile(model)(rows(0, grad=False)), model)
    assert (profile.total.forward.macs, profile.uncounted) == (0, ())
    assert "compiled code" not in caveat_kinds(profile)


@torch.no_grad()
def test_a_fused_op_has_no_family_from_the_words_in_its_name(fused_families):
    # The fused op's name has "convolution" in it, but the op only adds the bias and applies ReLU.
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU())
    profile = observe(lambda: torch.compile(model)(torch.randn(1, 4, 8, 8)), model)
    assert any(op.name.startswith("inductor::") and "convolution" in op.name for op in profile.ops)
    assert set(fused_families) == {"fused"}


@torch.no_grad()
def test_a_fused_op_that_spells_out_a_matrix_multiplication_is_a_product(fused_families):
    model = Calls(lambda self, x: self.dot(x), dot=Calls(lambda _, x: x[:, None] @ x[:, :, None]))
    observe(lambda: torch.compile(model)(rows()), model)
    assert fused_families == ["product"]


@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_attention_is_attention(fused_families):
    attend = Calls(lambda _, *qkv: flex_attention(*qkv, score_mod=lambda score, *_: score * 2))
    model = Calls(lambda self, *qkv: self.attend(*qkv), attend=attend)
    qkv = [torch.randn(1, 2, 8, 16) for _ in range(3)]
    with config.patch({"cpp.vec_isa_ok": None}):
        observe(lambda: torch.compile(model)(*qkv), model)
    assert [each for each in fused_families if each != "fused"] == ["attention"]
