"""A profile's card is known by the whole name that its driver reports."""

from dataclasses import replace

import pytest

from tests.traces.written import one_product


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    profile = one_product().load(tmp_path_factory.mktemp("cards"))
    named = lambda name: replace(profile.environment, device_name=f"NVIDIA {name}")  # noqa: E731
    return lambda name: replace(profile, environment=named(name))


@pytest.mark.parametrize(
    ("name", "tflops", "gb_per_second"),
    [
        ("GB300", 2500, 8000),
        ("GH200 120GB", 989, 4000),
        ("GH200 144G HBM3e", 989, 4900),
        ("H800", 989.5, 3350),
        ("H20-3e", 148, None),
        ("A800-SXM4-80GB", 312, 2039),
        ("A800-SXM4-40GB", 312, 1555),
        ("A800 80GB PCIe", 312, 1940),
        ("L40", 181.05, 864),
        ("L40S", 362, 864),
        ("RTX 6000 Ada Generation", 1457 / 4, 960),
        ("RTX PRO 6000 Blackwell Server Edition", 467.8, 1597),
        ("RTX PRO 6000 Blackwell Workstation Edition", 4000 / 8, 1792),
    ],
)
def test_a_card_gives_an_mfu(on, name, tflops, gb_per_second):
    profile = on(name)
    assert profile.analysis.mfu == pytest.approx(2 * 64 * 32 * 16 / 100e-6 / (tflops * 1e12))
    assert profile.analysis.peaks.bandwidth == (gb_per_second and gb_per_second * 1e9)
    assert "MFU" in profile.report()


@pytest.mark.parametrize("name", ["H100", "H800 PCIe", "L40G", "RTX PRO 6000 Blackwell Max-Q"])
def test_a_name_that_does_not_tell_a_listed_variant_has_no_peaks(on, name):
    assert on(name).analysis.peaks is None


@pytest.mark.parametrize(
    ("typed", "name"),
    [("GH200", "GH200"), ("B300", "B300"), ("L40", "L40"), ("PRO 6000", "RTX PRO 6000")],
)
def test_a_short_name_is_not_taken_for_a_longer_one(on, typed, name):
    assert on("H100").with_peaks(typed).hardware.source == f"listed for {name}"
