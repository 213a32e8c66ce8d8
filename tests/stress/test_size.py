import pytest
import torch
from torch import nn

from tests.helpers import batch, linear, macs, observe, run_python


@pytest.mark.soak
def test_memory_stays_flat_with_changing_shapes_and_short_lived_modules(at_length):
    steps = 1_000_000 if at_length else 40_000
    program = f"""
        import gc, mmap, torch, flopsx
        from torch import nn
        torch.set_num_threads(1)
        class Model(nn.Linear):
            def forward(self, x):
                return nn.Sequential(nn.Tanh())(super().forward(x))
        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        model = Model(2, 3)
        with flopsx.profile(model) as profiler:
            for step in range({steps}):
                if step == 20_000:
                    warm = resident()
                model(torch.ones(1 + step % 1000, 2)).sum().backward()
                profiler.step()
            print(resident() - warm)
        profile = profiler.result()
        root = profile[""]
        print(profile.steps, root.forward.macs, root.backward.macs, len(profile.modules))
    """
    run = run_python(program, hung_after=3600 if at_length else 600)
    growth, *counts = map(int, run.stdout.split())
    print(f"{steps} steps: memory grew by {growth} bytes")
    expected = 6 * 500_500 * (steps // 1000)
    assert counts == [steps, expected, expected, 3]
    assert growth < 2_000_000


@pytest.mark.soak
def test_a_very_large_model(at_length):
    blocks = 25_000 if at_length else 2500
    model = nn.Sequential(
        *(nn.Sequential(linear(2, 2), nn.Tanh(), nn.Identity()) for _ in range(blocks))
    )
    profile = observe(lambda: model(torch.ones(1, 2, requires_grad=True)).sum().backward(), model)
    assert len(profile.modules) == 4 * blocks + 1
    assert {macs(block) for block in profile[""].children} == {(4, 8, 0)}
    assert len(str(profile).splitlines()) < 40


def test_nesting_as_deep_as_python_allows():
    nested = [linear()]
    with pytest.raises(RecursionError):  # noqa: PT012
        while True:
            nested.append(nn.Sequential(nested[-1]))
            nested[-1](batch())
    depth = len(nested) - 10  # meeting a module for the first time takes a few frames
    model = nested[depth]
    profile = observe(lambda: model(batch()).sum().backward(), model)
    assert macs(profile[".".join("0" * depth)]) == (512, 512, 0)
    assert max(map(len, str(profile).splitlines())) <= 100


def test_a_tree_deeper_than_python_could_recurse():
    model = leaf = linear()
    for _ in range(3000):
        model = nn.ModuleList([model])
    profile = observe(lambda: leaf(batch()), model)
    assert (profile[""].forward.macs, profile[""].params) == (512, 128)
    assert "512" in str(profile)
