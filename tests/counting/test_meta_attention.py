"""On the meta device, attention counts as the fused kernel that a GPU would run."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.counting.masks import kept
from tests.helpers import Calls, macs, observe


def t(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def kernels(function):
    names = {op.name for op in observe(function).ops if op.macs}
    return {name.removeprefix("aten::").removeprefix("_scaled_dot_product_") for name in names}


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("mask", [None, "causal", "boolean", "added"])
@pytest.mark.parametrize(
    ("key_heads", "keys", "width"), [(4, 64, 8), (2, 64, 8), (4, 96, 16), (1, 96, 8)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_counts_dtype_and_saved_tensors(dtype, key_heads, keys, width, mask, dropout):
    shapes = (2, 4, 64, 8), (2, key_heads, keys, 8), (2, key_heads, keys, width)
    q, k, v = (t(*shape, dtype=dtype, grad=True) for shape in shapes)
    options = {"dropout_p": dropout, "enable_gqa": key_heads != 4, "is_causal": mask == "causal"}
    if mask in ("boolean", "added"):
        options["attn_mask"] = t(64, keys, dtype=torch.bool if mask == "boolean" else dtype)
    plain, saved = attention(q, k, v, **options), []

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            output = attention(q, k, v, **options)
        assert (output.shape, output.dtype) == (plain.shape, plain.dtype)
        assert output.is_contiguous()
        output.sum().backward()

    profile, scores = observe(step), 8 * 64 * keys
    assert macs(profile.total) == (scores * (8 + width), 2 * scores * (8 + width), scores * 8)
    assert {f"torch.{op.dtype}" for op in profile.ops if op.macs} == {str(dtype)}
    removed = scores - 8 * kept(64, keys, at_end=False, after=0) if mask == "causal" else 0
    assert sum(op.masked_macs for op in profile.ops) == removed * (3 * (8 + width) + 8)
    assert max(each.untyped_storage().nbytes() for each in saved) < scores * dtype.itemsize


@pytest.mark.parametrize(
    "mode",
    [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
)
def test_bytes_are_those_of_the_inputs_and_outputs(mode):
    with mode():
        q = t(1, 2, 256, 16)
        (op,) = observe(lambda: attention(q, q, q)).ops
    # And a float32 for each query, and the three words of the generator's state.
    assert (op.dtype, op.bytes) == ("bfloat16", 4 * q.nbytes + 2 * 256 * 4 + 24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_joining_the_heads_needs_no_copy(dtype):
    q = t(2, 16, 4, 8, dtype=dtype).transpose(1, 2)
    assert len(observe(lambda: attention(q, q, q).transpose(1, 2).reshape(2, 16, 32)).ops) == 1


def test_a_bias_that_is_trained_gets_its_gradient():
    q, bias = t(2, 4, 16, 8), t(4, 16, 16, grad=True)
    found = kernels(lambda: attention(q, q, q, bias).sum().backward())
    assert found == {"efficient_attention", "efficient_attention_backward"}
    assert bias.grad.shape == bias.shape


def test_the_programs_choice_of_back_end_holds():
    q = t(1, 2, 16, 8)
    for choice, kernel in [
        (sdpa_kernel(SDPBackend.MATH), "bmm"),
        (sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True), "bmm"),
        (sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), "efficient_attention"),
        (sdpa_kernel(SDPBackend.CUDNN_ATTENTION), "cudnn_attention"),
        (contextlib.nullcontext(), "flash_attention"),
    ]:
        with choice:
            assert kernels(lambda: attention(q, q, q)) == {kernel}


def test_what_a_gpu_cannot_fuse_stays_plain():
    q, double = t(2, 2, 16, 8), t(2, 2, 16, 8, dtype=torch.float64)
    assert kernels(lambda: attention(double, double, double)) == {"bmm"}
    assert kernels(lambda: attention(q, q[:1], q[:1])) == {"bmm"}


@pytest.mark.parametrize(
    "arguments",
    [
        (t(1, 3, 16, 8), t(1, 3, 16, 8)),
        (t(1, 2, 16, 8), t(1, 2, 15, 8)),
        (t(1, 2, 16, 8), t(1, 2, 16, 8, dtype=torch.float16)),
        (t(1, 2, 16, 8), t(1, 2, 16, 8), t(5, 5)),
        (t(1, 2, 16, 8), t(1, 2, 16, 8), None, 1.5),
    ],
)
def test_a_faulty_call_still_fails(arguments):
    with flopsx.profile(), pytest.raises(RuntimeError):
        attention(t(1, 2, 16, 8), *arguments)


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_unobserved_code_see_what_they_always_see():
    q = t(1, 2, 16, 8, grad=True)
    model = Calls(lambda _, x: attention(x, x, x))

    def seen():
        with FakeTensorMode() as mode:
            fake = model(mode.from_tensor(q)).grad_fn.name()
        exported = torch.export.export(model, (q,)).run_decompositions({})
        return fake, make_fx(model)(q).code, exported.graph_module.code

    before = seen(), model(q).grad_fn.name()
    with flopsx.profile():
        assert seen() == before[0]
        assert model(q).grad_fn.name() != before[1]
    assert model(q).grad_fn.name() == before[1]


def sequence_first(dtype=torch.bfloat16):
    return t(2, 16, 4, 8, dtype=dtype, grad=True).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_program_sees_the_layouts_of_unfused_attention(dtype):
    def layouts():
        q, v = sequence_first(dtype), t(2, 4, 16, 8, dtype=dtype, grad=True)
        output = attention(q, q, v)
        joined = output.transpose(1, 2).contiguous()
        (gradient,) = torch.autograd.grad(joined.sum(), v)
        return [(each.dtype, each.stride()) for each in (output, joined, gradient)]

    with flopsx.profile():
        observed = layouts()
    assert observed == layouts()


def test_only_the_copy_that_a_gpu_is_spared_is_left_out():
    q = sequence_first()
    profile = observe(lambda: attention(q, q, q).transpose(2, 3).contiguous())
    assert [op.bytes for op in profile.ops if op.name == "aten::clone"] == [2 * q.nbytes]


@pytest.mark.parametrize(
    ("key_heads", "has_bias"), [(4, False), (4, True), (2, False)], ids=["flash", "bias", "grouped"]
)
def test_a_gradient_penalty_has_the_backward_macs_of_unfused_attention(key_heads, has_bias):
    def step():
        q, k = t(2, 4, 16, 8, grad=True), t(2, key_heads, 16, 8, grad=True)
        bias = t(16, 16, grad=True) if has_bias else None
        output = attention(q, k, k, bias, enable_gqa=key_heads != 4)
        (gradient,) = torch.autograd.grad(output.square().sum(), q, create_graph=True)
        gradient.square().sum().backward()
        assert all(each.grad.shape == each.shape for each in (q, k, bias) if each is not None)

    fused = observe(step).total
    with sdpa_kernel(SDPBackend.MATH):
        unfused = observe(step).total
    assert fused.forward.macs == 2 * 8 * 16 * 16 * 8
    assert fused.backward.macs >= unfused.backward.macs > 2 * fused.forward.macs


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_and_batched_derivatives_work():
    q = t(1, 2, 16, 8, grad=True)
    with flopsx.profile():
        output = attention(q, q, q)
        (batched,) = torch.autograd.grad(
            output, q, t(3, *q.shape), retain_graph=True, is_grads_batched=True
        )
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(t(*q.shape), t(*q.shape))
            results = attention(dual, q, q), *torch.autograd.grad(output, q, dual)
            assert [forward_ad.unpack_dual(each).tangent.shape for each in results] == [q.shape] * 2
    assert batched.shape == (3, *q.shape)


def test_inputs_and_outputs_may_be_updated_in_place():
    leaf = t(1, 2, 16, 8, grad=True)
    with flopsx.profile():
        q = leaf * 2
        output = attention(q, q, q).mul_(2)
        q.zero_()
        output.sum().backward()
    assert leaf.grad.shape == leaf.shape


@pytest.mark.parametrize("observes", ["forward", "backward"])
def test_a_checkpoint_may_span_the_start_or_the_stop(observes):
    q = t(1, 2, 16, 8, grad=True)
    with flopsx.profile() if observes == "forward" else contextlib.nullcontext():
        loss = checkpoint(attention, q, q, q, use_reentrant=False).sum()
    with flopsx.profile() if observes == "backward" else contextlib.nullcontext():
        loss.backward()
    assert q.grad.shape == q.shape
