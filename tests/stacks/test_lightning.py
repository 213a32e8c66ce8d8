"""Lightning with DDP on two ranks."""

import pytest

import flopsx
from tests.distributed.launch import launch
from tests.helpers import macs
from tests.stacks.models import work

pytestmark = pytest.mark.stacks


def test_rank_zero_has_its_steps_and_one_all_reduce_for_each(tmp_path):
    pytest.importorskip("lightning")
    assert launch("tests.stacks.lightning_job", folder=tmp_path) == [4, 4]
    job, profile = (flopsx.load(tmp_path / f"flopsx{x}.json") for x in ("", ".rank0"))
    assert (job.job.world_size, work(job)) == (2, (3, 24, 120))
    assert work(profile) == (3, 12, 60)
    assert macs(profile.total) == macs(profile["head"]) == (60 * 128, 2 * 60 * 128, 0)
    assert profile["evaluation"].forward.macs == 16 * 5 * 128
    assert (profile.total.params, profile.unused_parameters) == (72 + 128, ())
    sums = [row for row in profile.collectives if row.name == "all_reduce"]
    assert [(row.calls, row.bytes, row.group_size) for row in sums] == [(3, 3 * 200 * 4, 2)]
    assert profile.total.optimizer.flops >= 3 * 4 * 200  # the norm, the scaling and the update
