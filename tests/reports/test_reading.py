"""A report starts with the answer, says no more than applies, and fits 80 columns."""

import re
from collections import OrderedDict
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from rich.cells import cell_len
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx import units
from flopsx.reports.table.view import GROUPINGS
from tests.helpers import ROOT, Calls, batch, linear, observe, report_text, train
from tests.result.samples import FORMAT_1, retimed


def nested(depth, name):
    model = leaf = linear()
    for _ in range(depth):
        model = nn.Sequential(OrderedDict({name: model}))
    return observe(lambda: leaf(batch()).sum().backward(), model)


@pytest.mark.parametrize("depth", [3, 14, 30, 48])
def test_every_level_is_indented_and_every_name_is_whole(depth):
    lines = nested(depth, "post_attention_layernorm").report(min_share=0).splitlines()
    assert max(map(cell_len, lines)) <= 80
    starts = [line.index("└") for line in lines if "└ post_attention_layernorm" in line]
    assert len(starts) == depth
    assert starts == sorted(set(starts))


def test_beyond_the_width_levels_are_counted():
    lines = nested(100, "x").report(min_share=0).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert [line[:7] for line in lines if re.match(r"\+\d+ └", line)] == ["+48 └ x", "+96 └ x"]


@pytest.mark.parametrize("by", GROUPINGS)
@pytest.mark.parametrize("columns", [None, "class,shape,params,calls,macs,flops,bytes,time,bound"])
def test_every_view_fits_with_long_names(by, columns):
    name = "a_name_of_very_nearly_the_whole_width_of_the_terminal_which_stays_in_one_piece"
    text = nested(6, name).report(by=by, min_share=0, columns=columns)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.count(name[:20]) == text.count(name)
    assert (name in text) or by not in ("tree", "module")


def test_findings_come_before_the_tables_and_conventions_come_last():
    lines = str(flopsx.load(FORMAT_1)).splitlines()
    assert lines.index("Findings") < next(n for n, line in enumerate(lines) if "FLOPs  " in line)
    assert lines[-2].startswith("A MAC is a multiply-add")


@pytest.mark.parametrize("by", GROUPINGS)
@pytest.mark.parametrize("suffix", ["txt", "md"])
def test_what_was_not_measured_has_no_column_and_no_dashes(by, suffix, tmp_path):
    with torch.device("meta"):
        model = Calls(lambda self, x: self.used(x), used=linear(), spare=linear())
        untimed = train(model, batch())
    uncounted = observe(lambda: linear()(batch()), detail="module")
    for profile, absent in ((untimed, {"time", "FLOP/s", "bound"}), (uncounted, {"MACs", "FLOPs"})):
        profile.save(tmp_path / f"p.{suffix}", by=by, min_share=0)
        lines = (tmp_path / f"p.{suffix}").read_text("utf-8").splitlines()
        tables = " ".join(line for line in lines if "  " in line or line.startswith("|"))
        assert not {*absent, "n/a", "-"} & set(tables.split())


def test_communication_that_was_not_timed_has_no_waits():
    profile = flopsx.load(ROOT / "tests/pinned/profiles/gpu.rank0.json")
    rows = tuple(
        row._replace(host_seconds=None, device_seconds=None) for row in profile.collectives
    )
    assert "calls bytes waited" in report_text(profile)
    text = report_text(replace(profile, collectives=rows, wall_seconds=None))
    assert "calls bytes blocks.0.up: all_reduce" in text
    assert "a rank waited" not in text


def test_caveats_appear_only_where_they_apply():
    profile = retimed(flopsx.measure(linear(), batch()), lambda op: 1.0)
    slight, heavy = (replace(profile, overhead_seconds=each) for each in (0.001, 0.2))
    assert "flopsx itself took about 200ms (20.0%)" in report_text(heavy)
    assert not re.search("flopsx itself|×N|hidden|marks|recompute|loss|shared", report_text(slight))


@pytest.mark.parametrize("widths", [[8] * 201, range(200, 401)], ids=["alike", "growing"])
def test_blocks_fold_before_the_cut(widths, tmp_path):
    sizes = list(pairwise(widths))
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(OrderedDict(up=linear(*each))) for each in sizes))
    profile = flopsx.measure(model, input_shape=(1, widths[0]))
    total = units.count(sum(a * b for a, b in sizes))
    assert f"*.up ×200 (Linear) {total} 200 {total} " in report_text(profile, by="module")
    for by in ("tree", "module"):
        profile.save(tmp_path / "p.md", by=by)
        text = (tmp_path / "p.md").read_text()
        assert f"| layers \\*.up ×200 | Linear | {total} | 200 | {total} |" in text
    assert "199.up" in profile.report(by="module", min_share=0, fold=False)


def with_loss(self, x):
    return functional.cross_entropy(self.head(x), torch.zeros(4, dtype=torch.long))


def timed_loss(model):
    """The log-softmax and the look-up take 1 s each, forward and backward, and all else nothing."""
    profile = flopsx.measure(model, batch(), backward=True)
    return retimed(profile, lambda op: float("softmax" in op.name or "nll" in op.name))


def test_the_top_modules_own_time_is_called_the_loss_on_evidence():
    said = "Calls's own code, without its children, took 4.00s (100.0%): the loss."
    model = Calls(with_loss, head=linear())
    assert said in report_text(timed_loss(model))
    assert said in report_text(timed_loss(nn.Sequential(nn.Sequential(model))))
    text = report_text(
        timed_loss(Calls(lambda self, x: self.head(x).log_softmax(1), head=linear()))
    )
    assert "took 2.00s (100.0%): aten::_log_softmax" in text
    assert "the loss" not in text


def test_a_loss_outside_the_model_is_named():
    model = Calls(None, head=linear())
    profile = retimed(observe(lambda: with_loss(model, batch()), model), lambda op: 1.0)
    assert re.search(r"Outside any module, .* the loss 2\.00s", report_text(profile))


def test_the_recompute_row_of_fused_attention_is_explained():
    def attend(self, x):
        return functional.scaled_dot_product_attention(x, x, x)

    def square(self, x):
        return checkpoint(lambda x: (x @ x.mT).tanh(), x, use_reentrant=False)

    x = torch.ones(1, 2, 4, 8, requires_grad=True)
    assert "The recompute row is fused attention" in report_text(train(Calls(attend), x))
    assert "fused attention" not in report_text(train(Calls(square), x))
    both = Calls(lambda self, x: attend(self, x).sum() + square(self, x).sum())
    assert f"Of recompute, {2 * 4 * 4 * 8} MACs are fused attention" in report_text(train(both, x))


def test_a_profile_of_nothing_says_so():
    text = report_text(observe(lambda: None))
    assert "No op or module ran" in text
    assert not re.search("Achieved|MFU", text)


def test_measure_states_its_inputs_and_mode(tmp_path):
    class Net(nn.Linear):
        def forward(self, x, extra=None, note=None, scale=1):
            return super().forward(x)

    model = Net(8, 2)
    given = {"extra": [torch.ones(2, dtype=torch.long), None], "note": "private", "scale": 0.5}
    flopsx.measure(model, batch(), given, backward=True).save(tmp_path / "p.json")
    assert (
        "Measured Net([4×8] float32, extra=([2] int64, None), note=str, scale=0.5) in train mode, "
        "with backward."
    ) in report_text(flopsx.load(tmp_path / "p.json"))
    made_up = flopsx.measure(model.eval(), input_shape=(3, 8))
    assert "Measured Net([3×8] float32) in eval mode, under no_grad." in report_text(made_up)


def test_shared_time_is_marked():
    def shared(node):
        part = replace(node.forward, shared_seconds=0.5)
        children = (shared(node.children[0]), *node.children[1:]) if node.children else ()
        return replace(node, forward=part, children=children)

    profile = flopsx.measure(nn.Sequential(linear(8, 8), linear(8, 2)), batch())
    profile = retimed(profile, lambda op: 1.0)
    text = str(replace(profile, total=shared(profile.total)))
    assert ["~1.00s" in line for line in text.splitlines() if "(Linear)" in line] == [True, False]
    assert "25.0% of the time is shared" in text


def test_the_gpus_idle_time_is_put_down_to_a_module_by_name():
    profile = flopsx.measure(nn.Sequential(linear(8, 8), nn.Tanh(), linear(8, 2)), batch())
    profile = retimed(profile, lambda op: 8.0 if op.module == "1" else 1.0, waiting=0.5)
    busy = replace(profile.total.forward, busy_seconds=5.0)
    text = report_text(replace(profile, total=replace(profile.total, forward=busy)))
    assert "It waited 5.00s for the host, most of all for code in layer 1: 4.00s." in text


@pytest.mark.parametrize("by", ["tree", "module"])
def test_a_module_with_work_and_no_call_has_a_row(by):
    profile = flopsx.measure(Calls(lambda self, x: self.part(x), part=linear()), batch())
    model = replace(profile[""], children=(replace(profile["part"], calls=0),))
    profile = replace(profile, total=replace(profile.total, children=(model,)))
    assert "part (Linear) 128 0 512" in report_text(profile, by=by, columns="params,calls,macs")
