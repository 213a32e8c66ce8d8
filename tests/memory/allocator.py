"""What the allocator itself says, to hold flopsx against."""

import itertools

import torch

import flopsx


def storage_bytes(tensors):
    storages = (each.untyped_storage() for each in tensors if each is not None)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def recorded_peak(profiler):
    """The most that torch.profiler saw allocated on the CPU, above what there was."""
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    sizes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(sizes))


def torch_profiler():
    activities = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=activities, profile_memory=True)


def follow(function, model=None, steps=1, **options):
    with flopsx.profile(model, memory=True, **options) as profiler:
        for _ in range(steps):
            function()
            profiler.step()
    return checked(profiler.result())


def checked(profile):
    memory = profile.memory
    assert sum(memory.by_kind.values()) == memory.peak_bytes == profile.total.memory.at_peak_bytes
    assert min(memory.by_kind.values()) >= 0
    for node in (profile.total, *profile.modules):
        assert sum(each.memory.at_peak_bytes for each in node.children) <= node.memory.at_peak_bytes
    assert "unread memory" not in [each.kind for each in profile.caveats]
    return profile


def bytes_by_kind(profile):
    return {kind: size for kind, size in profile.memory.by_kind.items() if size}
