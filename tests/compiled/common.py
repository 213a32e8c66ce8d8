import torch
from torch import nn

from tests.helpers import linear, macs, observe

PRODUCT = 16 * 32 * 32  # the MACs of `layer()` on `rows()`


def layer():
    return linear(32, 32)


def rows(count=16, grad=True):
    return torch.randn(count, 32, requires_grad=grad)


def mlp():
    return nn.Sequential(layer(), nn.Tanh(), layer())


def trained(model, run, **options):
    """The profile of one step, where `run` gives the loss."""
    model.zero_grad()
    return observe(lambda: run().backward(), model, **options)


def own_macs(profile):
    return {node.name: macs(node.own) for node in profile.modules}


def fused(profile):
    return [op for op in profile.ops if op.name.startswith("inductor::")]


def caveat_kinds(profile):
    """Of its caveats, but for those that only say how long something took."""
    return {each.kind for each in profile.caveats} - {"compiling", "mapping compiled code"}


def assert_like_eager(compiled, eager):
    assert own_macs(compiled) == own_macs(eager)
    assert compiled.uncounted == ()
    assert caveat_kinds(compiled) <= caveat_kinds(eager) | {"unknown mask"}, compiled.notes
    for node in eager.modules:
        if node.all_phases.flops:
            assert compiled[node.name].calls == node.calls, node.name
            assert compiled[node.name].all_phases.seconds > 0, node.name
