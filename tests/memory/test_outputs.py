"""Findings, reports, saving, merging and comparing."""

import csv
import json
from dataclasses import replace

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx.cli.main import main
from flopsx.result.ranks import Rank
from tests.helpers import Calls, linear
from tests.memory.allocator import checked, follow


def stack(checkpointed=False, rows=256):
    """Each of the four blocks keeps 128 + 128 + 32 KiB for 256 rows."""

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
        return x

    blocks = (nn.Sequential(linear(32, 128), nn.GELU(), linear(128, 32)) for _ in range(4))
    model = Calls(forward, blocks=nn.ModuleList(blocks))
    return flopsx.measure(model, torch.ones(rows, 32), backward=True, memory=True)


def finding(profile, kind):
    return next((each for each in profile.analysis.findings if each.kind == kind), None)


def test_which_blocks_to_checkpoint():
    plain, checkpointed = stack(), stack(checkpointed=True)
    found = finding(plain, "checkpoint")
    assert found.module == "blocks.*"
    assert "keep 1.18 MB of activations" in found.text
    assert "more time" in found.text
    saved = plain.memory.peak_bytes - checkpointed.memory.peak_bytes
    assert saved <= found.share * plain.memory.peak_bytes <= 1.5 * saved
    assert finding(checkpointed, "checkpoint") is None


def test_checkpointing_is_not_advised_where_the_optimizers_step_would_be_the_peak():
    blocks = (nn.Sequential(linear(64, 64), nn.Tanh()) for _ in range(8))
    model, x = nn.Sequential(*blocks), torch.ones(112, 64)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile = follow(step, model, steps=2)
    # Weights, gradients, two moments, the square roots of one, and the input.
    expected = 5 * 8 * 64 * 64 * 4 + 112 * 64 * 4
    assert profile.memory.optimizer_peak_bytes == pytest.approx(expected, rel=0.001)
    assert (profile.memory.peak_phase, finding(profile, "checkpoint")) == ("backward", None)


def test_logits_that_dominate():
    model = Calls(lambda self, x: self.head(x).log_softmax(-1), head=linear(8, 1000))
    found = finding(flopsx.measure(model, torch.ones(100, 8), backward=True, memory=True), "logits")
    assert (found.module, "takes 400 kB" in found.text) == ("head", True)
    assert finding(stack(), "logits") is None
    numbered = nn.Sequential(linear(8, 8), linear(8, 1000))
    assert (
        finding(flopsx.measure(numbered, torch.ones(100, 8), memory=True), "logits").module == "1"
    )


def test_optimizer_state_that_dominates():
    model = linear(100, 100)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    profile = follow(lambda: (model(torch.ones(100)).sum().backward(), optimizer.step()), model)
    assert "takes 80 kB, 50% of the peak" in finding(profile, "optimizer state").text


@pytest.mark.parametrize("every", [1, 2])
def test_memory_that_grows_and_the_module_that_allocates_it(every):
    model, kept = nn.Sequential(linear(), nn.Tanh(), linear(16, 2)), []
    model[1].register_forward_hook(lambda _, __, output: kept.append(output.detach()))
    profile = follow(lambda: model(torch.ones(4, 8)).sum().backward(), model, steps=9, every=every)
    found = finding(profile, "growth")
    assert (found.module, found.text[:27]) == ("1", "Memory grows by 256 B a ste")


def test_a_kept_scalar_is_no_finding():
    model, kept = linear(), []
    profile = follow(lambda: kept.append(model(torch.ones(4, 8)).sum().detach()), model, steps=17)
    assert (profile.memory.growth.bytes, finding(profile, "growth")) == (16 * 4, None)


@pytest.mark.parametrize(
    "make", [torch.ones, lambda *shape: torch.from_numpy(numpy.ones(shape, "f"))]
)
def test_batches_that_were_all_made_earlier_are_no_growth(make):
    model, batches = linear(), [make(64, 8) for _ in range(9)]
    turns = iter(batches)
    profile = follow(lambda: model(next(turns)), model, steps=9)
    assert (profile.memory.growth, profile.memory.by_kind["before"]) == (None, 9 * 64 * 8 * 4)


def test_uneven_batches_are_no_growth():
    model, kept, rows = linear(), [None], iter([1, 5, 2, 7, 3, 1, 4, 2, 8, 6])
    profile = follow(lambda: kept.__setitem__(0, model(torch.ones(next(rows), 8))), model, steps=10)
    assert profile.memory.growth is None


def test_every_report_has_the_columns_and_the_peak(tmp_path):
    profile = stack()
    for name in ("p.txt", "p.md", "p.csv", "p.html", "p.speedscope.json"):
        profile.save(tmp_path / name)
        text = (tmp_path / name).read_text()
        assert "Peak memory on cpu is" in text
        assert "activation" in text
    assert max(map(len, str(profile).splitlines())) <= 100
    assert profile.rows()[2]["activation_bytes"] == 288 * 1024
    graphs = json.loads((tmp_path / "p.speedscope.json").read_text())["profiles"]
    assert [each["endValue"] for each in graphs if each["name"] == "memory"] == [
        profile.memory.peak_bytes
    ]


def test_sorting_by_memory(tmp_path):
    profile, saved, table = stack(), str(tmp_path / "p.json"), tmp_path / "p.csv"
    profile.save(saved)
    assert flopsx.load(saved) == profile
    assert main(["report", saved, "--by=module", "--sort=memory", "-o", str(table)]) == 0
    sizes = [int(row["memory"]) for row in csv.DictReader(table.read_text().splitlines())]
    assert (sizes, sum(sizes)) == (sorted(sizes, reverse=True), profile.memory.peak_bytes)
    assert "no memory to sort by" in flopsx.measure(linear(), torch.ones(8)).report(sort="memory")


def test_the_page_draws_memory(show):
    profile = stack()
    page = show(profile)
    page.select_option("#size", "memory")
    megabytes = f"{profile.memory.peak_bytes / 1e6:.2f}M"
    assert page.locator("#flame > div").first.text_content().split() == ["all", megabytes]


def test_diff_fails_on_a_higher_peak(tmp_path, capsys):
    low, high, none = (str(tmp_path / f"{name}.json") for name in ("low", "high", "none"))
    stack(checkpointed=True).save(low)
    stack().save(high)
    flopsx.measure(linear(), torch.ones(8)).save(none)
    statuses = [
        main(["diff", *pair, "--fail-above", "memory=5%", "--by", "memory"])
        for pair in ((high, low), (low, high), (low, none))
    ]
    assert statuses == [0, 1, 2]
    assert "peak memory is over the limit of 5%" in capsys.readouterr().err
    change = flopsx.diff(flopsx.load(high), flopsx.load(low)).total
    assert change.delta("memory") < 0 < change.delta("bytes")


@pytest.mark.parametrize("from_files", [False, True])
def test_merging_gives_the_rank_with_the_highest_peak(from_files, tmp_path):
    sizes = enumerate([64, 256, 128])
    given = ranks = [replace(stack(rows=rows), rank=Rank(rank, 3, "job")) for rank, rows in sizes]
    if from_files:
        given = [tmp_path / f"{rank}.json" for rank in range(3)]
        for profile, path in zip(ranks, given, strict=True):
            profile.save(path)
    merged = checked(flopsx.merge(given))
    assert merged.memory == replace(ranks[1].memory, rank=1)
    assert [each.memory for each in merged.modules] == [each.memory for each in ranks[1].modules]
    assert "Peak memory on cpu of rank 1" in str(merged)
