"""A profile has the TF32 settings under which its ops ran. The CPU stands in for a card."""

import pytest
import torch

import flopsx
from flopsx.capture.assemble import environment
from tests.helpers import batch, linear


@pytest.fixture
def use_tf32(monkeypatch):
    monkeypatch.setattr(environment, "_busiest", lambda ops: "cuda")
    monkeypatch.setattr(environment, "device_name", lambda device: "Some card")
    monkeypatch.setattr(environment, "has_tf32", lambda device: True)
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield lambda is_on: setattr(matmul, "fp32_precision", "tf32" if is_on else "ieee")
    matmul.fp32_precision = before


@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize("is_on", [False, True])
def test_a_later_change_is_not_recorded(use_tf32, is_on, has_steps):
    use_tf32(not is_on)
    with flopsx.profile() as profiler:
        use_tf32(is_on)
        linear()(batch())
        if has_steps:
            profiler.step()
            use_tf32(not is_on)
    use_tf32(not is_on)
    assert profiler.result().environment.tf32_matmul == is_on
