"""Each finding on a model with the problem planted, and on one without."""

import itertools
import json
import time
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear, observe, train
from tests.result.samples import FORMAT_1, retimed

PEAKS = {"float32": 1e9, "bandwidth": 1e9}


def of_kind(profile, kind):
    return [finding for finding in profile.analysis.findings if finding.kind == kind]


def about_time(profile):
    return replace(profile, memory=None).analysis.findings


def near_roofline(op):
    return 1.1 * max(op.flops, op.bytes) / 1e9


@pytest.fixture(scope="module")
def blocks():
    parts = [Calls(lambda s, x: s.b(s.a(x)), a=linear(64, 96), b=linear(96, 64)) for _ in range(3)]
    return flopsx.measure(nn.Sequential(*parts), torch.ones(32, 64))


def test_a_model_near_its_roofline_has_no_findings(blocks):
    assert retimed(blocks, near_roofline).with_peaks(PEAKS).analysis.findings == ()


def test_lost_time_is_traced_to_module_op_and_shape_and_ranked(blocks):
    def seconds(op):
        return near_roofline(op) * (9 if op.module.endswith("b") else 1)

    each = 2 * 32 * 64 * 96 / 1e9
    profile = retimed(blocks, seconds, outside=17 * each).with_peaks(PEAKS)
    lost, outside = profile.analysis.findings
    assert (lost.kind, lost.module, lost.op) == ("roofline", "*.b", "aten::mm")
    assert lost.shapes == ((32, 96), (96, 64))
    assert (lost.share, outside.share) == pytest.approx((3 * 8.9 / 50, 17 / 50))
    assert "1. aten::mm on [32×96] [96×64] in the layers *.b" in str(profile)


def test_a_kernel_that_really_stalls_is_found():
    @torch.library.custom_op("flopsx_findings::stall", mutates_args=())
    def stall(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.3)
        return x.clone()

    model = nn.Sequential(linear(), Calls(lambda self, x: stall(x)))
    (finding,) = of_kind(flopsx.measure(model, batch()).with_peaks(PEAKS), "slowest")
    assert (finding.module, finding.op) == ("1", "flopsx_findings::stall")


def test_without_peaks_the_slowest_op_is_named_but_not_judged(blocks):
    profile = retimed(blocks, lambda op: 20.0 if op.module.endswith("a") else 1.0)
    assert [(each.kind, each.module) for each in profile.analysis.findings] == [("slowest", "*.a")]


@pytest.mark.parametrize("planted", [True, False])
def test_time_outside_the_model(planted):
    model = Calls(lambda self, x: time.sleep(0 if planted else 0.3))
    profile = observe(lambda: (time.sleep(0.3 if planted else 0), model(batch())), model)
    assert len(of_kind(profile, "outside")) == planted


def test_waiting_outside_for_a_busy_device_is_no_loss(blocks):
    assert not of_kind(retimed(blocks, near_roofline, waiting=0.0), "outside")


@pytest.mark.parametrize("planted", [True, False])
def test_a_device_that_waits_for_the_host(planted, blocks):
    profile = retimed(blocks, near_roofline, waiting=0.8 if planted else 0.05)
    assert [round(each.share, 6) for each in of_kind(profile, "host")] == [0.8] * planted


@pytest.mark.parametrize("planted", [True, False])
def test_recomputation(planted):
    def forward(self, x):
        x = checkpoint(self.inner, x, use_reentrant=True) if planted else self.inner(x)
        return nn.functional.scaled_dot_product_attention(*[x.view(1, 1, 4, 16)] * 3)

    profile = train(Calls(forward, inner=linear()), batch(grad=True))
    assert profile.total.recompute.macs > 0  # fused attention has some either way
    assert [each.module for each in of_kind(profile, "recompute")] == ["inner"] * planted


@pytest.mark.parametrize(("mixed", "planted"), [(True, True), (True, False), (False, False)])
def test_float32_in_a_mixed_precision_run(mixed, planted):
    def forward(self, x):
        with torch.autocast("cpu", enabled=mixed):
            x = self.body(x)
        with torch.autocast("cpu", enabled=mixed and not planted):
            return self.head(x.float())

    profile = train(Calls(forward, body=linear(), head=linear(16, 8)), batch())
    assert [each.module for each in of_kind(profile, "float32")] == ["head"] * planted


@pytest.mark.parametrize("planted", [True, False])
def test_unused_parameters(planted):
    spare = linear().requires_grad_(planted)
    profile = train(Calls(lambda self, x: self.used(x), used=linear(), spare=spare), batch())
    assert [each.module for each in of_kind(profile, "unused")] == ["spare"] * planted


def test_heads_that_take_turns_are_not_to_be_removed():
    heads = nn.ModuleList([linear(), linear()])
    with flopsx.profile(heads) as profiler:
        for step in range(4):
            heads[step % 2](batch()).sum().backward()
            profiler.step()
    (finding,) = of_kind(profiler.result(), "unused")
    assert "only in some steps, most of all 0.weight, in 2 of 4" in finding.text
    assert "remove" not in finding.text.lower()


def test_a_stored_reason_that_its_steps_contradict_is_not_shown(tmp_path):
    assert "never ran" in " ".join(str(flopsx.load(FORMAT_1)).split())
    document = json.loads(FORMAT_1.read_text())
    document["unused_parameters"][0]["steps_used"] = 1
    (tmp_path / "p.json").write_text(json.dumps(document))
    assert "never ran" not in " ".join(str(flopsx.load(tmp_path / "p.json")).split())


def test_an_op_far_below_the_bandwidth_is_not_memory_bound():
    # 8 MB move in 8 ms at the peak.
    profile = flopsx.measure(nn.Sequential(nn.ReLU()), torch.ones(1000, 1000))
    profile = retimed(profile, lambda op: 0.008 / 0.014).with_peaks(PEAKS)
    (finding,) = about_time(profile)
    assert "1.4% of its roofline" in finding.text
    assert "bound" not in finding.text
    assert profile.analysis.bound(profile["0"]) is None


def on_a_card(model, x, seconds, waiting=0.0):
    profile = retimed(flopsx.measure(model, x), seconds, waiting=waiting, device_type="cuda")
    return profile.with_peaks("bf16=16G,fp32=1G,bandwidth=100G")


@pytest.mark.parametrize(
    ("outputs", "advice"), [(1001, "pad it to 1024"), (1000, None), (1024, None)]
)
def test_only_a_size_that_the_matrix_units_dislike_is_to_be_padded(outputs, advice):
    model = nn.Sequential(linear(128, outputs)).bfloat16()
    profile = on_a_card(model, torch.ones(64, 128).bfloat16(), lambda op: 4 * op.flops / 16e9)
    (finding,) = about_time(profile)
    assert finding.share == pytest.approx(0.75)
    assert advice in finding.text if advice else "multiple" not in finding.text


def test_float32_on_a_card_is_told_what_mixed_precision_would_save():
    model = nn.Sequential(linear(128, 128))
    profile = on_a_card(model, torch.ones(128, 128), lambda op: 1.25 * op.flops / 1e9)
    (finding,) = about_time(profile)
    assert (finding.kind, finding.share) == ("precision", pytest.approx(15 / 16 / 1.25))


@pytest.mark.parametrize("planted", [True, False])
def test_a_value_read_back_from_a_waiting_device_is_named(planted):
    gate = Calls(lambda self, x: x * (x.sum().item() if planted else x.sum()))
    profile = on_a_card(nn.Sequential(linear(), gate), batch(), lambda op: 1e-5, waiting=0.9)
    (finding,) = about_time(profile)
    assert finding.kind == "host"
    assert ("_local_scalar_dense in layer 1 (" in finding.text) == planted


def many_named(make):
    names = [first + second for first in "abcde" for second in "uvwxyz"]
    return nn.Sequential(OrderedDict((name, make()) for name in names))


def test_a_slow_product_that_is_spread_over_modules_is_found():
    profile = flopsx.measure(many_named(lambda: linear(64, 64)), torch.ones(64, 64))
    profile = retimed(profile, lambda op: 5 * op.flops / 1e9).with_peaks(PEAKS)
    (finding,) = about_time(profile)
    assert (finding.kind, finding.op, finding.type) == ("spread", "aten::mm", "Linear")
    assert finding.share == pytest.approx(0.8)


def test_an_op_that_is_spread_over_classes_is_found_once():
    kinds = itertools.cycle([nn.ReLU, lambda: Calls(lambda self, x: x.relu())])
    profile = retimed(flopsx.measure(many_named(lambda: next(kinds)()), batch()), lambda op: 1.0)
    (finding,) = about_time(profile)
    assert (finding.kind, finding.op, finding.type) == ("spread", "aten::relu", None)
    assert "100% of the time (30.0 s), spread over 30 modules" in finding.text


def test_without_ops_a_class_is_still_found():
    model = many_named(lambda: Calls(lambda self, x: time.sleep(0.005)))
    first = about_time(observe(lambda: model(batch()), model, detail="module"))[0]
    assert (first.kind, first.type) == ("spread", "Calls")


def test_a_region_within_the_model_does_not_explain_the_time_outside():
    model = Calls(flopsx.region("inner")(lambda self, x: time.sleep(0.2)))
    (finding,) = of_kind(observe(lambda: (time.sleep(0.2), model(batch())), model), "outside")
    assert (finding.region, "lines=True" in finding.text) == (None, True)


@pytest.mark.parametrize(("outside", "first"), [(9.0, "outside"), (0.28, "unused")])
def test_a_parameter_that_never_learns_yields_only_to_a_large_loss(outside, first):
    model = Calls(lambda self, x: self.used(x), used=linear(), spare=linear())
    profile = retimed(train(model, batch()), lambda op: 0.5 * bool(op.macs), outside=outside)
    kinds = [each.kind for each in profile.analysis.findings]
    assert (kinds[0], sorted(kinds)) == (first, ["outside", "unused"])


def test_products_that_other_programs_interrupted_at_random_are_not_slow():
    profile = flopsx.measure(many_named(lambda: linear(64, 64)), torch.ones(64, 64))
    interrupted = retimed(profile, lambda op: 12.0 if op.module[-1] in "uv" else 1.0)
    assert about_time(interrupted) == ()


def test_depthwise_convolutions_are_told_apart_from_the_others():
    groups = itertools.cycle([1, 16])
    model = many_named(lambda: nn.Conv2d(16, 16, 1, groups=next(groups), bias=False))
    profile = retimed(flopsx.measure(model, torch.ones(1, 16, 4, 4)), lambda op: 1.0)
    (finding,) = about_time(profile)
    assert finding.share == pytest.approx(0.5 * 15 / 16)
    assert "in 15 places" in finding.text
    assert "depthwise" in finding.text


def test_16_bits_on_a_processor_that_is_slow_at_them():
    profile = flopsx.measure(linear(128, 128).bfloat16(), torch.ones(128, 128).bfloat16())
    profile = retimed(profile, lambda op: op.flops / 1e9).with_peaks(
        "bf16=1G,fp32=10G,bandwidth=1T"
    )
    (finding,) = about_time(profile)
    assert (finding.kind, finding.share) == ("precision", pytest.approx(0.9))
    assert finding.text.startswith("Computing in float32 instead of")


@pytest.mark.parametrize(("pauses", "slow"), [([0.002] * 20, []), ([0.04], ["0"])])
def test_a_few_interrupted_modules_do_not_make_their_class_slow(pauses, slow):
    model = nn.Sequential(*(nn.ReLU() for _ in range(200)))
    profile = retimed(flopsx.measure(model, batch()), lambda op: 5e-6)

    def paused(node, seconds):
        forward = replace(node.forward, host_seconds=node.forward.host_seconds + seconds)
        return replace(node, own=replace(node.own, forward=forward))

    top = profile[""]
    children = tuple(map(paused, top.children, [*pauses, *[0.0] * 200]))
    total = replace(profile.total, children=(replace(top, children=children),))
    found = about_time(replace(profile, total=total, wall_seconds=0.041))
    assert [each.module for each in found if "own code" in each.text] == slow
