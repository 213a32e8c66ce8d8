"""Inductor's graphs, whose generated code allocates without any op."""

import pytest
import torch
from torch import nn

from tests.helpers import linear
from tests.memory.allocator import follow, recorded_peak, storage_bytes, torch_profiler

ROWS = 64


@pytest.mark.parametrize("compiled_before", [True, False])
def test_a_graphs_buffers_go_to_the_modules_that_fill_them(compiled_before):
    torch.compiler.reset()
    model = nn.Sequential(linear(8, 32), nn.GELU(), linear(32, 16), nn.GELU(), linear(16, 8))
    compiled, x = torch.compile(model), torch.ones(ROWS, 8)

    def step():
        compiled(x).sum().backward()
        model.zero_grad()

    if compiled_before:
        step()
    profile = follow(step, model, steps=3, skip=0 if compiled_before else 1)
    with torch_profiler() as theirs:
        step()
    peak = recorded_peak(theirs) + storage_bytes([x, *model.parameters()])
    assert profile.memory.peak_bytes == peak
    held = [profile[name].memory for name in "01234"]
    assert [each.activation_bytes // (4 * ROWS) for each in held] == [32, 32, 16, 16, 0]
    assert [each.gradient_bytes // 4 for each in held] == [8 * 32, 0, 32 * 16, 0, 16 * 8]
    assert profile.memory.growth is None
