"""Runs the checks in h100/. Their card changes torch for good, so they get their own process."""

import importlib.util
import os

import pytest

from tests.helpers import ROOT, run_pytest


@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_code_that_inductor_generates_for_an_h100(marker):
    paths = [os.environ.get("PYTHONPATH")]
    if not importlib.util.find_spec("triton"):
        paths.append(str(ROOT / "build" / "triton"))
        if not os.path.isdir(paths[-1]):
            pytest.skip("needs Triton, which scripts/test installs into build/triton")
    checks = sorted(ROOT.glob("tests/compiled/h100/check_*.py"))
    # pytest's logging plugin would turn on the compiler's trace log, which is slow.
    options = ["-m", marker, "-pno:logging", "-ptests.compiled.h100.card"]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CUDA_VISIBLE_DEVICES": ""}
    # Importing DeepSpeed sets this, and a CUDA build would then take the card for a real one.
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    run_pytest(*options, *checks, **environment)
