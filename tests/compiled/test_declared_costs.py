"""The cost that a region declares in compiled or scripted code."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.compiled.common import PRODUCT, layer, rows
from tests.helpers import needs_torchscript, observe


class Kernel(nn.Module):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def forward(self, x):
        with flopsx.region("fixed", macs=self.cost), flopsx.region("free"):
            x = x.tanh()
        with flopsx.region("by rows", macs=x.size(0) * 10):
            return x + 1


@pytest.mark.parametrize("compiled_first", [True, False])
def test_it_counts_in_its_module_at_each_calls_sizes(compiled_first):
    model, counter = nn.Sequential(layer(), Kernel(1000), Kernel(7)), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    if compiled_first:
        compiled(rows())
    profile = observe(lambda: [compiled(rows(count)) for count in (16, 5)], model)
    assert [profile[name].forward.macs for name in "12"] == [2000 + 210, 14 + 210]
    assert {op.name for op in profile.ops if "region" in op.name} == {
        "region::fixed",
        "region::by rows",
    }
    assert (counter.frame_count, profile.analysis.is_lower_bound) == (1, False)


def test_compiled_blocks_have_their_own_costs_and_no_further_ops():
    model, counter = nn.Sequential(Kernel(1000), Kernel(7)), CompileCounter()
    for block in model:
        block.compile(backend=counter, fullgraph=True)
    profile = observe(lambda: model(rows()), model)
    assert [profile[name].forward.macs for name in "01"] == [1000 + 160, 7 + 160]
    assert counter.op_count == 2 * counter.frame_count


def test_a_decorator_counts_under_inductor():
    model = layer()
    run = torch.compile(flopsx.region("kernel", macs=1000)(lambda x: model(x)), fullgraph=True)
    outer = torch.compile(lambda x: run(x), fullgraph=True)
    assert observe(lambda: outer(rows()), model).total.forward.macs == PRODUCT + 1000
    assert observe(lambda: run(rows()), model).total.forward.macs == PRODUCT + 1000


def test_in_a_checkpoint_it_makes_a_lower_bound():
    model = Kernel(1000)
    run = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="eager")
    run(rows())
    assert observe(lambda: run(rows()), model).analysis.is_lower_bound
    assert not observe(lambda: model(rows()), model).analysis.is_lower_bound


def costly(x):
    with flopsx.region("kernel", macs=1000):
        return x + 1


def free(x):
    with flopsx.region("kernel"):
        return x + 1


@needs_torchscript
def test_in_torchscript_it_makes_a_lower_bound():
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Sequential(Kernel(1000))), saved)
    saved.seek(0)
    scripted = torch.jit.load(saved), torch.jit.script(costly), torch.jit.script(free)
    profiles = [observe(lambda each=each: each(rows())) for each in scripted]
    assert [each.analysis.is_lower_bound for each in profiles] == [True, True, False]
