"""What several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import flopsx

ROOT = Path(__file__).parent.parent
PHASES = ("forward", "backward", "recompute", "optimizer")

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def with_torchscript(*values, **options):
    return pytest.param(*values, marks=needs_torchscript, **options)


def observe(function, model=None, **options):
    with flopsx.profile(model, **options) as profiler:
        function()
    profile = profiler.result()
    assert_consistent(profile)
    return profile


def train(model, *inputs):
    return observe(lambda: model(*inputs).sum().backward(), model)


def macs(node):
    return node.forward.macs, node.backward.macs, node.recompute.macs


def linear(inputs=8, outputs=16):
    """512 MACs on `batch()`."""
    return nn.Linear(inputs, outputs, bias=False)


def batch(grad=False):
    return torch.randn(4, 8, requires_grad=grad)


class Calls(nn.Module):
    """A module made of a function of (self, *inputs) and named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def assert_consistent(profile):
    """Each node is exactly its own cost plus its children's, and the ops add up to the total."""
    for node in (profile.total, *profile.modules):
        assert all(child.params <= node.params for child in node.children)
        for phase in PHASES:
            parts = [getattr(each, phase) for each in (node.own, *node.children)]
            for field in ("macs", "flops", "bytes", "host_seconds", "device_seconds"):
                values = [getattr(part, field) or 0 for part in parts]
                assert min(values) >= 0
                assert sum(values) == (getattr(getattr(node, phase), field) or 0)
    assert sum(op.flops for op in profile.ops) == (profile.total.all_phases.flops or 0)
    assert len({node.name for node in profile.modules}) == len(profile.modules)


def run_python(code, *, env=None, check=True, hung_after=600):
    """Runs a program in a fresh interpreter."""
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=hung_after,
        check=False,
    )
    assert not check or run.returncode == 0, run.stdout + run.stderr
    return run


def report_text(profile, **options):
    """The report on one line, so that a phrase is found wherever the lines break."""
    return " ".join(profile.report(**options).split())


def run_pytest(*arguments, **environment):
    """Runs tests in a process of their own, and asserts that they pass."""
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    print(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr
