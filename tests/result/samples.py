"""Profiles for the tests of what is done with one."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import flopsx
from flopsx.result.cost import PHASES, Cost, PhaseCosts
from tests.helpers import Calls, batch, linear

FORMAT_1 = Path(__file__).with_name("format-1.json")
AWKWARD = ['=HYPERLINK("x")', "</script><img src=x onerror=alert(1)>", "[bold]\x1b[2J", "a|b*c*"]


def small(width=16, steps=2):
    """Forward MACs a step: 32 × `width` in `first`, and 8 × `width` in `second`."""
    model = Calls(
        lambda self, x: self.second(self.first(x).relu()),
        first=linear(8, width),
        second=linear(width, 2),
        spare=linear(3, 1),
    )
    optimizer = torch.optim.SGD(model.parameters())
    with flopsx.profile(model) as profiler:
        for _ in range(steps):
            with flopsx.region("step"):
                model(batch()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    return profiler.result()


def awkwardly_named():
    model = nn.ModuleDict({name: linear() for name in AWKWARD})
    with flopsx.profile(model) as profiler, flopsx.region("@SUM(A1)"):
        for part in model.values():
            part(batch())
    return profiler.result()


def retimed(profile, seconds_of, *, outside=0.0, waiting=None, **environment):
    """The same work with made-up times, so that a test does not depend on a clock.

    With `waiting`, the times are a device's, which waits for the host that share of them.
    """
    on_stream = waiting is not None
    ops = tuple(
        op._replace(
            host_seconds=0.0 if on_stream else seconds_of(op),
            device_seconds=seconds_of(op) if on_stream else None,
            device=environment.get("device_type", op.device),
        )
        for op in profile.ops
    )

    def rebuilt(node, name):
        children = tuple(rebuilt(child, child.name) for child in node.children)
        own, whole = {}, {}
        for phase in PHASES:
            rows = (op.cost for op in ops if (op.module, op.phase) == (name, phase))
            cost = sum(rows, Cost())
            own[phase] = replace(cost, device_wait_seconds=(waiting or 0) * cost.seconds)
            whole[phase] = sum((getattr(child, phase) for child in children), own[phase])
        return replace(node, **whole, own=PhaseCosts(**own), children=children)

    return replace(
        profile,
        total=rebuilt(profile.total, None),
        ops=ops,
        wall_seconds=sum(op.seconds for op in ops) + outside,
        garbage_seconds=0.0,
        environment=replace(profile.environment, **environment),
    )
