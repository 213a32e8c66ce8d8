import json
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import flopsx
from flopsx.calibrate import calibration
from flopsx.hardware.traits import fitted
from flopsx.result.hardware import MeasuredRates
from flopsx.result.ranks import Collective
from tests.helpers import ROOT, Calls, report_text
from tests.result.samples import retimed, small

META = {"device": "meta", "dtype": torch.bfloat16}
CARD = "bf16=100T,bandwidth=1T,link=100G"
USUAL, A100 = fitted("average"), fitted("A100 SXM 80GB")


def product(rows, side=8192, layers=1, **options):
    model = nn.Sequential(*(nn.Linear(side, side, bias=False, **META) for _ in range(layers)))
    return flopsx.measure(model, torch.ones(rows, side, **META), warmup=0, **options)


def seconds(profile, peaks=CARD):
    return profile.with_peaks(peaks).analysis.predicted_seconds


def test_a_large_product_takes_its_arithmetic_and_a_thin_one_its_traffic():
    arithmetic = 2 * 8192**3 / (USUAL.product_share * 100e12)
    assert seconds(product(8192)) == pytest.approx(arithmetic, rel=0.02)
    traffic = 2 * 8192**2 / (USUAL.product_bandwidth * 1e12)
    assert seconds(product(1)) == pytest.approx(traffic + USUAL.latency, rel=0.05)


def test_a_thin_product_is_limited_by_memory_on_a_card_with_a_low_peak():
    reading = 2 * 16384**2 / (A100.product_bandwidth * 4e12)
    assert seconds(product(1, side=16384), "H20") == pytest.approx(reading, rel=0.1)


def test_a_partly_filled_wave_of_tiles_costs_more_than_its_share():
    def each_row(rows):  # 108 processors, and 12 tiles for each 128 rows
        return seconds(product(rows, side=3072), "A100 SXM 80GB") / rows

    assert each_row(10 * 128) > 1.15 * each_row(9 * 128)


def test_small_ops_wait_for_the_host_except_at_the_low_end():
    step = product(1, side=8, layers=10).with_peaks(CARD).analysis.prediction.step
    assert (step.seconds, step.high) == pytest.approx((10 * 15e-6, 20 * 15e-6))
    assert 0.85 * 10 * USUAL.latency < step.low < 10 * 5e-6


def test_a_kernel_in_a_model_is_a_quarter_slower_than_one_alone():
    ratio = seconds(product(4096, layers=500)) / 500 / seconds(product(4096))
    assert ratio == pytest.approx(1.25, abs=0.02)


def test_the_time_is_that_of_one_step_and_modules_add_up_to_all():
    profile = product(512, layers=2, repeat=3, backward=True).with_peaks(CARD)
    step = profile.analysis.predicted_seconds
    assert step == pytest.approx(seconds(product(512, layers=2, backward=True)))
    assert profile.total.all_phases.predicted_seconds == pytest.approx(3 * step)
    assert sum(op.predicted_seconds for op in profile.ops) == pytest.approx(3 * step)
    first, second = profile["0"], profile["1"]
    twice = pytest.approx(2 * first.forward.predicted_seconds, rel=0.1)
    assert second.backward.predicted_seconds == twice
    assert first.forward.seconds is None
    assert "predicted" in profile.report().split("module")[1].splitlines()[0]


def attention(queries, keys, causal=False, card="A100 SXM 80GB", key_heads=32):
    attend = nn.functional.scaled_dot_product_attention
    cache = torch.ones(8, key_heads, keys, 128, **META)
    model = Calls(lambda self, x: attend(x, cache, cache, is_causal=causal, enable_gqa=True))
    return seconds(flopsx.measure(model, torch.ones(8, 32, queries, 128, **META)), card)


def test_a_causal_mask_halves_long_attention():
    arithmetic = 4 * 8 * 32 * 32768**2 * 128 / (A100.attention_share * 312e12)
    assert attention(32768, 32768) == pytest.approx(arithmetic, rel=0.01)
    assert attention(32768, 32768, causal=True) == pytest.approx(arithmetic / 2, rel=0.02)


def test_short_attention_is_less_efficient():
    assert attention(256, 256) / 256**2 > 1.5 * attention(8192, 8192) / 8192**2


@pytest.mark.parametrize("key_heads", [8, 32])
def test_decoding_takes_the_time_to_read_the_cache(key_heads):
    reading = 2 * 2 * 8 * key_heads * 65536 * 128 / (A100.attention_bandwidth * 2039e9)
    assert attention(1, 65536, key_heads=key_heads) == pytest.approx(reading, rel=0.02)


@pytest.mark.parametrize(("rows", "read"), [(1, 1), (2, 2 - 1 / 64), (4096, 64)])
def test_only_chosen_experts_are_read(rows, read):
    weights = torch.ones(64, 4096, 4096, **META).transpose(1, 2)
    ends = torch.ones(64, device="meta", dtype=torch.int32)
    model = Calls(lambda self, x: torch._grouped_mm(x, weights, ends))
    profile = flopsx.measure(model, torch.ones(rows, 4096, **META))
    moved = 2 * 4096 * (read * 4096 + 2 * rows)
    assert seconds(profile, "bf16=1e18,bandwidth=1G") == pytest.approx(
        moved / (USUAL.expert_bandwidth * 1e9), rel=0.001
    )


def sending(name, size, sent, card, phase="forward", calls=1):
    row = Collective(name, None, phase, size, calls, sent, None, None, group="tensor")
    return seconds(replace(product(1, side=8), collectives=(row,)), card)


@pytest.mark.parametrize(
    ("name", "size", "card", "rate"),
    [
        ("all_reduce", 2, "A100 SXM 80GB", 300e9 * A100.link_share / 2),
        ("all_gather", 2, "A100 SXM 80GB", 300e9 * A100.link_share),
        ("all_gather", 64, "H100 SXM,network=25G", 25e9 * 0.6),
        ("all_to_all", 64, "H100 SXM,network=80G", 10e9 * 0.6 * 63 / 56),
        ("all_gather", 2, "MI300X", 64e9 * USUAL.link_share),
        ("all_gather", 8, "RTX 4090", 31e9 * fitted("L40S").link_share),
    ],
)
def test_a_large_message_goes_by_the_slowest_link(name, size, card, rate):
    expected = 10**13 * (size - 1) / size / rate
    assert sending(name, size, 10**13, card) == pytest.approx(expected, rel=0.002)


def test_a_small_message_takes_the_latency_of_its_hops():
    # Between 16 nodes, an all-reduce goes up and down a tree, and an all-gather around a ring.
    within = A100.link_latency + 127 * A100.hop_latency
    found = sending("all_gather", 128, 1000, "A100 SXM 80GB", calls=1000)
    assert found == pytest.approx(1000 * (within + 15 * 60e-6), rel=0.01)
    found = sending("all_reduce", 128, 1000, "A100 SXM 80GB", calls=1000)
    assert found == pytest.approx(1000 * (within + 127 * A100.hop_latency + 8 * 60e-6), rel=0.01)


def test_work_hides_half_of_all_but_one_gather():
    profile = product(8192, layers=10)
    row = Collective("all_gather", None, "forward", 2, 10, 10**10, None, None)
    gathering = seconds(replace(profile, collectives=(row,))) - seconds(profile)
    blocking = replace(profile, collectives=(row._replace(group="tensor"),))
    assert gathering == pytest.approx((0.1 + 0.9 / 2) * (seconds(blocking) - seconds(profile)))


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
    assert "rates that were measured" in report_text(profile)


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
    assert f"No time is predicted, since no peak is known for {lack}" in report_text(profile)


def test_a_real_profile_says_how_far_it_is_from_its_prediction():
    card = {"device_type": "cuda", "device_name": "NVIDIA A10"}
    profile = retimed(small(steps=2), lambda op: 0.0, outside=1.0, **card)
    launching = sum(op.calls for op in profile.ops) / 2 * 15e-6
    assert profile.analysis.predicted_seconds == pytest.approx(launching)
    assert f"A step took 500ms, {0.5 / launching:,.2f} × the predicted" in report_text(profile)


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
