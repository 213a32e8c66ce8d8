import pytest
import torch

from tests.device.simulator import build
from tests.helpers import run_pytest


def test_the_simulated_device():
    run_pytest("tests/device", FLOPSX_SIMULATOR="sim")


@pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(),
    reason="needs a CUDA build of torch and no GPU: see scripts/test-cuda-guard",
)
def test_torchs_cuda_guard_on_the_stand_in_runtime():
    run_pytest("tests/device", FLOPSX_SIMULATOR="cuda", LD_PRELOAD=str(build("cuda")[0]))
