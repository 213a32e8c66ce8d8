"""FSDP2, as one rank of four under the fake process group."""

from tests.helpers import run_python


def test_gathered_parameters_are_neither_activations_nor_a_modules_gradients():
    run_python("""
        import torch
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from tests.memory.allocator import follow, recorded_peak, torch_profiler

        torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
        for part in (*model[:3], model):
            fully_shard(part, mesh=mesh)
        optimizer, x = torch.optim.SGD(model.parameters(), momentum=0.9), torch.ones(2, 64)

        def step():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        profile = follow(step, model, steps=2)
        with torch_profiler() as theirs:
            step()
        shard = 64 * 64
        expected = recorded_peak(theirs) + 8 * shard + x.nbytes
        assert profile.memory.peak_bytes == expected, profile.memory
        assert profile.memory.by_kind["parameters"] >= 8 * shard, profile.memory
        held = [profile[name].memory for name in "0123"]
        assert {(each.gradient_bytes, each.optimizer_bytes) for each in held} == {(shard, shard)}
        assert [each.activation_bytes for each in held] == [512, 512, 512, 0], held
        assert profile[""].memory.activation_bytes == 3 * 512, profile[""].memory
    """)
