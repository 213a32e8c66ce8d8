"""An op that is not what its name suggests runs as ever, and is listed instead of miscounted."""

import pytest
import torch
from torch import nn

import flopsx
from flopsx.capture.modules.scripted import hidden_ops
from tests.helpers import needs_torchscript, observe, run_python

X = torch.ones(4, 4)


ADDED = [
    ("aten::mm", "(Tensor self, Tensor mat2, int times) -> Tensor", (X, X, 3)),
    ("aten::mm", "(Tensor[] self, str mat2) -> Tensor", ([X], "x")),
    ("aten::relu", "(Tensor self) -> Tensor", (X,)),
    ("aten::matmul", "(Tensor self, Tensor other) -> Tensor", (X, X)),
    ("aten::copy_", "(Tensor? self, Tensor?[] others) -> Tensor", (X, [None, X])),
    ("aten::_flash_attention_forward", "(Tensor query, int cum_seq_q) -> Tensor", (X, 1)),
    ("quantized::linear", "(Tensor X, Tensor W) -> Tensor", (X, X)),
]


def check_overload(overload, name, schema, arguments):
    space, base = name.split("::")
    with torch.library._scoped_library(space, "FRAGMENT") as library:
        library.define(f"{base}.{overload}{schema}")
        library.impl(f"{base}.{overload}", lambda *_: torch.full((2, 2), 7.0), "CPU")
        op, results = getattr(getattr(getattr(torch.ops, space), base), overload), []
        profile = observe(lambda: results.append(op(*arguments)))
    assert results[0].tolist() == [[7, 7], [7, 7]], name
    assert ([each.name for each in profile.uncounted], profile.total.forward.flops) == ([name], 0)


def test_an_overload_that_is_added_under_a_known_name():
    """In a process of its own: removing one makes torch forget the op's other overloads too."""
    run = run_python("""
        from tests.counting.test_unexpected_ops import ADDED, check_overload
        print(len([check_overload(f"extra{index}", *each) for index, each in enumerate(ADDED)]))
    """)
    assert run.stdout == "7\n"


@pytest.mark.parametrize("known", [False, True])
def test_an_op_that_is_defined_again_while_a_profile_runs(known):
    name = "quack_symmetric_mm"
    if torch._C._jit_get_schemas_for_operator(f"inductor::{name}"):
        pytest.skip("this torch defines the op")

    def call(schema, *arguments):
        with torch.library._scoped_library("inductor", "FRAGMENT") as library:
            library.define(name + schema)
            library.impl(name, lambda *_: torch.empty(4, 4), "CPU")
            if known or len(arguments) == 1:
                profiler.step()  # which looks for new ops
            assert getattr(torch.ops.inductor, name)(*arguments).shape == (4, 4)

    with flopsx.profile() as profiler:
        call("(Tensor x) -> Tensor", X)
        call("(Tensor other, int x) -> Tensor", X, 2)
    profile = profiler.result()
    assert (profile.total.forward.macs, [each.calls for each in profile.uncounted]) == (64, [1])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_kernels_that_bypass_the_dispatcher_are_named():
    def scripted():
        return torch.jit.script(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Hardswish()).eval())

    x = torch.ones(1, 3, 8, 8)
    for model in (scripted(), torch.jit.freeze(scripted())):
        profile = observe(lambda model=model: model(x), model)
        assert profile.total.forward.macs == 512 * 27
        assert "hidden work" not in {each.kind for each in profile.caveats}
    model = torch.jit.optimize_for_inference(scripted())
    assert hidden_ops(model) == {"prim::mkldnn_convolution", "prim::MKLDNNHardSwish_"}
    for given in (model, None):
        profile = observe(lambda: model(x), given)
        (caveat,) = (each for each in profile.caveats if each.kind == "hidden work")
        assert "prim::mkldnn_convolution" in caveat.text
        assert profile.analysis.is_lower_bound


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("grad", [False, True])
@needs_torchscript
def test_a_fusion_group_is_named_once_the_executor_has_made_it(grad):
    model = torch.jit.script(nn.Sequential(*[nn.Tanh() for _ in range(3 + grad)]))  # two types
    assert hidden_ops(model) == set()
    allowed, needs_llvm = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    try:
        for _ in range(4):
            model(torch.ones(4, requires_grad=grad))
    finally:
        torch._C._jit_override_can_fuse_on_cpu(allowed)
        torch._C._jit_set_te_must_use_llvm_cpu(needs_llvm)
    assert hidden_ops(model) == {"prim::TensorExprGroup"}
