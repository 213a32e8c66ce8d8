import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx.capture.assemble import environment
from tests.helpers import ROOT, Calls, batch, linear, observe, report_text, train
from tests.result.samples import retimed, small

H100 = {"device_type": "cuda", "device_name": "NVIDIA H100 80GB HBM3"}


def lasting(profile, seconds, **device):
    return retimed(profile, lambda op: 0.0, outside=seconds, **device)


def test_mfu_leaves_out_recomputation_and_hfu_adds_it():
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=True), inner=linear())
    profile = lasting(train(model, batch(grad=True)), 0.01).with_peaks({"float32": 1e6})
    analysis = profile.analysis
    assert analysis.mfu == pytest.approx(2 * (512 + 1024) / 1e6 / 0.01)
    assert analysis.hfu == pytest.approx(2 * (512 + 1024 + 512) / 1e6 / 0.01)
    assert "MFU 30.7%, HFU 41.0%" in report_text(profile)
    assert "float32 1.00M FLOP/s" in report_text(profile)


def test_achieved_rates_are_over_wall_time():
    analysis = lasting(flopsx.measure(linear(), batch()), 0.5).analysis
    assert analysis.flops_per_second == 2 * 512 / 0.5
    assert analysis.bytes_per_second == 4 * (32 + 128 + 64) / 0.5


def test_each_dtype_is_held_against_its_own_peak():
    model = Calls(lambda self, x: (self.a(x), self.b(x.half())), a=linear(), b=linear().half())
    profile = lasting(flopsx.measure(model, batch()), 1.0)
    assert profile.with_peaks("fp32=1M,fp16=4M").analysis.mfu == pytest.approx(1024e-6 + 256e-6)
    partial = profile.with_peaks("fp32=1M")
    assert partial.analysis.mfu is None
    assert "no peak is known for float16" in report_text(partial)


@pytest.mark.parametrize(
    ("settings", "product_peak", "convolution_peak"),
    [
        ({}, 66.9e12, 66.9e12),
        ({"tf32_convolution": True}, 66.9e12, 494.7e12),
        ({"tf32_matmul": True}, 494.7e12, 66.9e12),
        ({"device_count": 2}, 2 * 66.9e12, 2 * 66.9e12),
    ],
)
def test_tf32_counts_where_it_is_on(settings, product_peak, convolution_peak):
    model = nn.Sequential(linear(), nn.Conv1d(4, 1, 1, bias=False))
    profile = lasting(flopsx.measure(model, batch()), 1e-9, **H100, **settings)
    expected = (2 * 512 / product_peak + 2 * 64 / convolution_peak) / 1e-9
    assert profile.analysis.mfu == pytest.approx(expected)


@pytest.mark.parametrize(("major", "expected"), [(7, False), (9, True)])
def test_tf32_is_recorded_only_where_the_card_has_it(major, expected, monkeypatch):
    card = SimpleNamespace(major=major, name="Some card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    ops = [op._replace(device="cuda") for op in small().ops]
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        found = environment.describe(ops, [])
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert (found.device_name, found.tf32_matmul) == ("Some card", expected)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA L40G",
        None,
    ],
)
def test_an_unknown_device_gets_no_mfu(name):
    profile = lasting(small(), 1.0, device_type="cuda", device_name=name)
    assert profile.analysis.mfu is profile.analysis.peaks is None
    assert f"No MFU, since no peak is known for {name or 'this device'}" in report_text(profile)
    assert report_text(profile).count("--peaks") == 1


def test_given_rates_replace_only_those_that_they_name():
    peaks = lasting(small(), 1.0, **H100).with_peaks({torch.bfloat16: 700e12}).hardware
    assert (dict(peaks.flops)["bfloat16"], dict(peaks.flops)["tf32"]) == (700e12, 494.7e12)
    assert peaks.bandwidth == 3.35e12


@pytest.mark.parametrize(
    ("peaks", "message"),
    [("H900", "H100 SXM"), ("bf16=989", "such as 989T"), ("bf17=1T", "one of"), ({}, "no peak")],
)
def test_bad_peaks_are_refused(peaks, message):
    with pytest.raises(ValueError, match=message):
        small().with_peaks(peaks)


def test_every_card_has_a_source_and_is_found_by_each_name():
    table = json.loads((ROOT / "flopsx/hardware/cards.json").read_text())
    profile = small()
    for card in table["cards"]:
        assert card["sources"]
        assert set(card["sources"]) <= set(table["sources"])
        assert card["tflops"]["float32"] < card["tflops"]["float16"]
        assert profile.with_peaks(card["name"]).hardware.source == f"listed for {card['name']}"
        for name in card["reported_as"]:
            found = replace(profile, environment=replace(profile.environment, device_name=name))
            assert found.analysis.peaks.source == f"listed for {card['name']}"


def test_measuring_this_machine_gives_an_mfu_and_changes_nothing():
    profile = small()
    state = torch.get_rng_state()
    measured = profile.with_peaks("measure")
    assert measured.hardware.source.startswith("measured on")
    assert measured.hardware.bandwidth > 0
    assert measured.analysis.mfu > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.backends.cuda.matmul.fp32_precision == "none"
    with pytest.raises(ValueError, match="this machine does not have"):
        lasting(profile, 1.0, device_name="Another processor").with_peaks("measure")


@pytest.mark.parametrize(
    ("seconds", "waiting", "expected"),
    [
        (1e-3, None, [None, None]),
        (5e-6, None, ["host", "host"]),
        (5e-7, 0.1, ["compute", "memory"]),
        (2e-6, 0.1, ["compute", None]),
        (1e-3, 0.9, ["host", "host"]),
    ],
)
def test_what_bounds_each_module_and_op(seconds, waiting, expected):
    # The ridge is at 10 FLOPs a byte. The product has 43, and the ReLU an eighth.
    model = nn.Sequential(linear(256, 256), nn.ReLU())
    profile = retimed(
        flopsx.measure(model, torch.ones(256, 256)), lambda op: seconds, waiting=waiting
    )
    profile = profile.with_peaks("fp32=100T,bandwidth=10T")
    assert [profile.analysis.bound(profile[name]) for name in "01"] == expected
    ops = sorted(profile.ops, key=lambda op: op.module)
    assert [profile.analysis.bound(op) for op in ops] == expected


def test_without_peaks_compute_and_memory_are_not_told_apart():
    profile = retimed(small(), lambda op: 1.0)
    assert profile.analysis.bound(profile["first"]) is None


@pytest.mark.parametrize("name", ["0", "total", "decode"])
def test_a_region_has_no_bound_whatever_its_name(name):
    model, x = nn.Sequential(linear(256, 256)), torch.ones(256, 256)

    def run():
        with flopsx.region(name):
            model(x)

    profile = retimed(observe(run, model), lambda op: 2e-6, waiting=0.1)
    profile = profile.with_peaks("fp32=100T,bandwidth=10T")
    bound = profile.analysis.bound
    assert [bound(region) for region in profile.regions] == [None]
    assert [bound(profile.total), bound(profile.modules[-1])] == ["compute", "compute"]
