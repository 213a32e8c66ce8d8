import json
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import flopsx
from flopsx.calibrate import calibration
from flopsx.result.hardware import MeasuredRates
from flopsx.result.ranks import Collective
from tests.helpers import ROOT, Calls
from tests.planning.jobs import words
from tests.result.samples import retimed, small

META = {"device": "meta", "dtype": torch.bfloat16}
CARD = "bf16=100T,bandwidth=1T,link=100G"


def product(rows, side=8192, layers=1, **options):
    model = nn.Sequential(*(nn.Linear(side, side, bias=False, **META) for _ in range(layers)))
    return flopsx.measure(model, torch.ones(rows, side, **META), warmup=0, **options)


def seconds(profile, peaks=CARD):
    return profile.with_peaks(peaks).analysis.predicted_seconds


def test_a_large_product_takes_its_arithmetic_and_a_thin_one_its_traffic():
    assert seconds(product(8192)) == pytest.approx(2 * 8192**3 / (0.72 * 100e12), rel=0.002)
    assert seconds(product(1)) == pytest.approx(2 * 8192**2 / 0.8e12 + 3e-6, rel=0.001)


def test_small_ops_wait_for_the_host_except_at_the_low_end():
    step = product(1, side=8, layers=10).with_peaks(CARD).analysis.prediction.step
    assert step == pytest.approx((10 * 15e-6, 0.85 * 10 * 3e-6, 20 * 15e-6), rel=0.001)


def test_the_time_is_that_of_one_step_and_modules_add_up_to_all():
    profile = product(512, layers=2, repeat=3, backward=True).with_peaks(CARD)
    step = profile.analysis.predicted_seconds
    assert step == pytest.approx(seconds(product(512, layers=2, backward=True)))
    assert profile.total.all_phases.predicted_seconds == pytest.approx(3 * step)
    assert sum(op.predicted_seconds for op in profile.ops) == pytest.approx(3 * step)
    first, second = profile["0"], profile["1"]
    assert second.backward.predicted_seconds == pytest.approx(2 * first.forward.predicted_seconds)
    assert first.forward.seconds is None
    assert "predicted" in profile.report().split("module")[1].splitlines()[0]


def test_a_causal_mask_halves_attention():
    def attention(causal):
        attend = nn.functional.scaled_dot_product_attention
        model = Calls(lambda self, x: attend(x, x, x, is_causal=causal))
        return seconds(flopsx.measure(model, torch.ones(1, 32, 8192, 128, **META)))

    assert attention(False) == pytest.approx(4 * 32 * 8192**2 * 128 / (0.6 * 100e12), rel=0.002)
    assert attention(True) == pytest.approx(attention(False) / 2, rel=0.002)


@pytest.mark.parametrize(("rows", "read"), [(1, 1), (2, 2 - 1 / 64), (4096, 64)])
def test_only_chosen_experts_are_read(rows, read):
    weights = torch.ones(64, 4096, 4096, **META).transpose(1, 2)
    ends = torch.ones(64, device="meta", dtype=torch.int32)
    model = Calls(lambda self, x: torch._grouped_mm(x, weights, ends))
    profile = flopsx.measure(model, torch.ones(rows, 4096, **META))
    moved = 2 * 4096 * (read * 4096 + 2 * rows)
    assert seconds(profile, "bf16=1e18,bandwidth=1G") == pytest.approx(moved / 0.8e9, rel=0.001)


@pytest.mark.parametrize(
    ("name", "phase", "size", "card", "rate"),
    [
        ("all_reduce", "backward", 8, "H100 SXM", 450e9 / 2),
        ("all_gather", "forward", 8, "H100 SXM", 450e9),
        ("all_gather", "forward", 64, "H100 SXM,network=25G", 25e9),
        ("all_gather", "forward", 2, "MI300X", 64e9),
    ],
)
def test_communication_goes_by_the_slowest_link(name, phase, size, card, rate):
    row = Collective(name, None, phase, size, 10, 10**12, None, None)
    profile = replace(product(1, side=8), collectives=(row,))
    expected = 10**12 * (size - 1) / size / (0.7 * rate)
    assert seconds(profile, card) == pytest.approx(expected, rel=0.001)


def test_work_hides_all_but_one_gather():
    profile = product(8192, layers=10)
    row = Collective("all_gather", None, "forward", 2, 10, 10 * 14 * 10**8, None, None)
    gathering = replace(profile, collectives=(row,))
    summing = replace(profile, collectives=(row._replace(name="all_reduce"),))
    assert seconds(gathering) - seconds(profile) == pytest.approx(0.01, rel=0.001)
    assert seconds(summing) - seconds(profile) == pytest.approx(0.2, rel=0.001)


def test_measured_rates_are_interpolated():
    profile = product(64, side=64).with_peaks(CARD)
    size = 64**3 / (3 * 2 * 64**2)
    curve = MeasuredRates("product", "bfloat16", ((size / 2, 1e6), (size * 2, 4e6)))
    hardware = replace(profile.hardware, curves=(curve,), has_queue=False, launch_seconds=0.5)
    predicted = replace(profile, hardware=hardware).analysis.predicted_seconds
    assert predicted == pytest.approx(64**3 / 2e6 + 0.5)


def test_measuring_gives_a_profile_from_the_meta_device_rates_for_its_ops(monkeypatch):
    monkeypatch.setattr(calibration, "_SIDES", (256,))  # test_utilization.py measures real peaks
    monkeypatch.setattr(calibration, "_COPY_BYTES", 2**20)
    monkeypatch.setattr(calibration, "_SAMPLING_SECONDS", 0)
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).to("meta")
    profile = flopsx.measure(model, input_shape=(2, 8), memory=True).with_peaks("measure")
    assert {each.benchmark for each in profile.hardware.curves} == {"product", "gelu", "add"}
    assert math.isfinite(profile.analysis.predicted_seconds)
    assert profile.analysis.fits
    assert "rates that were measured" in words(profile)


def test_any_training_step_is_judged_and_saved(tmp_path):
    model = nn.Linear(32768, 32768, bias=False, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with flopsx.profile(model, memory=True) as profiler:
        model(torch.ones(4, 32768, device="meta")).sum().backward()
        optimizer.step()
    profile = profiler.result()
    assert profile.analysis.fits is profile.analysis.predicted_seconds is None
    # 12.9 GB of tensors, 5% of that, and 1 GB.
    assert [profile.with_peaks(f"T4,memory={n}G").analysis.fits for n in (14.5, 14.6)] == [0, 1]
    profile.with_peaks("T4").save(tmp_path / "p.json")
    saved = flopsx.load(tmp_path / "p.json")
    assert saved.analysis.fits is True
    assert saved.analysis.predicted_seconds == seconds(profile, "T4")


def test_without_memory_only_weights_that_are_too_large_tell():
    assert product(1).with_peaks("T4").analysis.fits is None
    assert product(1, side=2**17).with_peaks("T4").analysis.fits is False


@pytest.mark.parametrize(("peaks", "lack"), [("T4", "bfloat16"), ("bf16=1T", "bandwidth")])
def test_a_missing_peak_is_named(peaks, lack):
    profile = product(1).with_peaks("B200")
    profile = replace(profile, hardware=None).with_peaks(peaks)
    assert profile.analysis.predicted_seconds is profile.total.forward.predicted_seconds is None
    assert f"No time is predicted, since no peak is known for {lack}" in words(profile)


def test_a_real_profile_says_how_far_it_is_from_its_prediction():
    card = {"device_type": "cuda", "device_name": "NVIDIA A10"}
    profile = retimed(small(steps=2), lambda op: 0.0, outside=1.0, **card)
    launching = sum(op.calls for op in profile.ops) / 2 * 15e-6
    assert profile.analysis.predicted_seconds == pytest.approx(launching)
    assert f"A step took 500ms, {0.5 / launching:,.2f} × the predicted" in words(profile)


@pytest.mark.parametrize(
    ("typed", "name"),
    [("4090", "RTX 4090"), ("h20", "H20"), ("mi355", "MI355X"), ("NVL h200", "H200 NVL")],
)
def test_a_part_of_a_name_finds_a_card(typed, name):
    assert small().with_peaks(typed).hardware.source == f"listed for {name}"


@pytest.mark.parametrize(
    ("typed", "message"),
    [("H100", "H100 SXM, H100 NVL, H100 PCIe"), ("L41", "no card"), ("T4,memory=16", "80GiB")],
)
def test_a_doubtful_name_is_refused(typed, message):
    with pytest.raises(ValueError, match=message):
        small().with_peaks(typed)


def test_each_figure_of_a_card_names_its_source_or_has_none():
    table = json.loads((ROOT / "flopsx/hardware/cards.json").read_text())
    for card in table["cards"]:
        figures = {"memory", "link"} | ({"network", "products", "attention"} & set(card))
        assert {card[each]["source"] for each in figures} <= {None, *table["sources"]}
    judged = small().with_peaks("B200")
    assert (dict(judged.hardware.flops)["float4"], judged.hardware.link) == (9e15, 900e9)
