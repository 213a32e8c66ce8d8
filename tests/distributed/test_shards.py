"""Shards that are plain tensors. Each rank is played in turn, in a fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import flopsx
from tests.helpers import Calls, assert_consistent, batch, linear


@pytest.fixture
def job(tmp_path):
    def merged(make, run=lambda model, rank: model(batch()), size=2):
        paths = [tmp_path / f"{rank}.json" for rank in range(size)]
        for rank, path in enumerate(paths):
            dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
            try:
                model = make(rank)
                with flopsx.profile(model) as profiler:
                    run(model, rank)
            finally:
                dist.destroy_process_group()
            profiler.result().save(path)
        profile = flopsx.merge(paths)
        assert list(profile) == list(flopsx.merge(reversed(paths)))
        assert_consistent(profile)
        return profile

    return merged


def seeded(seed, make, *arguments):
    torch.manual_seed(seed)
    return make(*arguments)


def doubts(profile):
    return [each.text for each in profile.caveats if each.kind == "unknown shards"]


class RowParallel(nn.Linear):
    def forward(self, x):
        dist.all_reduce(y := x @ self.weight.T)
        return y + self.bias


def megatron(seed):
    """A half of an MLP of 8, 32 and 8 features."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), RowParallel(16, 8))
    for layer in model[1:]:
        nn.init.zeros_(layer.bias)
    return model


def test_tensor_parallelism_within_data_parallelism(job):
    merged = job(lambda rank: megatron(rank % 2), size=4)
    assert [merged[name].params for name in "012"] == [16, 8 * 32 + 32, 32 * 8 + 8]
    assert (merged.total.params, merged.total.param_bytes, doubts(merged)) == (568, 4 * 568, [])
    assert merged.total.local_params == 16 + 144 + 136


def test_shards_with_the_same_seed_are_not_known(job):
    (doubt,) = doubts(job(lambda rank: megatron(0)))
    assert "equal weights" in doubt


def test_experts_that_are_sharded_by_hand(job):
    def forward(self, x):
        dist.all_to_all_single(torch.empty_like(x), x)
        return [each(x) for each in (self.router, *self.experts)]

    def make(rank):
        torch.manual_seed(1 + rank)
        experts = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), linear()) for _ in range(2))
        return Calls(forward, router=seeded(0, linear, 8, 4), experts=experts, top_k=1)

    merged = job(make)
    assert (merged["router"].params, merged["experts"].params) == (32, 4 * 144)
    assert (merged.total.active_params, doubts(merged)) == (32 + 144, [])


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
@pytest.mark.parametrize("gathers", [False, True])
def test_replicas_count_once_at_whatever_step_they_stopped(job, seeds, gathers):
    def forward(self, x):
        if gathers:  # as a contrastive loss does
            dist.all_gather_into_tensor(torch.empty(8, 8), x)
        return self.layer(x)

    def run(model, rank):
        for _ in range(2 + rank):
            model(batch()).sum().backward()
            dist.all_reduce(model.layer.weight.grad)
            torch.optim.SGD(model.parameters()).step()

    merged = job(lambda rank: Calls(forward, layer=seeded(seeds[rank], linear)), run)
    assert (merged.total.params, doubts(merged)) == (128, [])


def test_different_weights_that_exchange_nothing_are_not_known(job):
    merged = job(lambda rank: seeded(rank, linear))
    assert (merged.total.params, len(doubts(merged))) == (128, 1)


def through_pipeline(model, rank):
    x = torch.zeros(4, 8) if rank else torch.zeros(4, dtype=torch.long)
    if rank:
        dist.recv(x, 0)
    y = model(x)
    if not rank:
        dist.send(y.detach(), 1)


def test_a_hand_written_pipeline_with_shared_names_and_a_tied_head(job):
    def make(rank):
        table, layer = seeded(0, nn.Embedding, 100, 8), seeded(1 + rank, linear, 8, 8)
        head = linear(8, 100)
        head.weight = table.weight
        return nn.Sequential(nn.Tanh(), layer, head) if rank else nn.Sequential(table, layer)

    merged = job(make, through_pipeline)
    assert [(node.name, node.type, node.params, node.forward.macs) for node in merged.modules] == [
        ("", "Sequential", 800 + 2 * 64, 4 * (800 + 2 * 64)),
        ("0", "Embedding", 800, 0),
        ("1", "Linear", 64, 256),
        ("0@stage1", "Tanh", 0, 0),
        ("1@stage1", "Linear", 64, 256),
        ("2", "Linear", 800, 3200),
    ]
    assert {op.module for op in merged.ops if op.macs} == {"1", "1@stage1", "2"}
    assert doubts(merged) == []


def test_a_profile_has_no_hash_that_would_reveal_a_few_values(job, tmp_path):
    job(lambda rank: nn.Linear(8, 2))
    weight, bias = flopsx.load(tmp_path / "0.json")[""].fingerprints
    assert (0 < weight[1] < 2**32, bias[1]) == (True, 0)
