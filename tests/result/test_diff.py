from dataclasses import replace

import pytest

import flopsx
from tests.helpers import batch, linear, observe
from tests.result.samples import retimed, small


def test_changes_are_per_step_and_largest_first():
    found = flopsx.diff(small(16, steps=2), small(32, steps=5), by="macs")
    # `first` has a forward and a weight gradient, and `second` an input gradient too.
    assert [(each.name, each.delta("macs")) for each in found.modules[:2]] == [
        ("first", 2 * 32 * 16),
        ("second", 3 * 8 * 16),
    ]
    assert found.total.growth("macs") == 1
    assert found.ops[0].name == "aten::mm"
    assert "+100.0%" in str(found)


def test_more_steps_of_the_same_are_no_change():
    first, second = (retimed(small(steps=n), lambda op: op.calls / 4) for n in (1, 3))
    found = flopsx.diff(first, second)
    assert found.modules == found.ops == ()
    assert "No module or op changed" in str(found)


def test_time_ranks_by_default_and_blames_the_module_itself():
    profile = small()
    before = retimed(profile, lambda op: 1.0)
    after = retimed(profile, lambda op: 3.0 if op.module == "second" else 1.0)
    assert [each.name for each in flopsx.diff(before, after).modules] == ["second"]


def test_added_and_removed_modules_are_named():
    before, after = small(), flopsx.measure(linear(), batch())
    changes = {each.name: each for each in flopsx.diff(before, after).modules}
    assert changes["first"].after is None
    assert "removed" in str(flopsx.diff(before, after, by="flops"))
    assert "new" in str(flopsx.diff(after, before, by="flops")).split()


def test_another_device_is_pointed_out():
    profile = small()
    other = replace(profile, environment=replace(profile.environment, device_name="Tesla T4"))
    assert "then Tesla T4" in flopsx.diff(profile, other).notes[0]


def test_what_cannot_be_compared_is_refused():
    profile = small()
    with pytest.raises(TypeError, match=r"flopsx\.load"):
        flopsx.diff("a.json", profile)
    with pytest.raises(ValueError, match="second profile has no observed step"):
        flopsx.diff(profile, observe(lambda: None, skip=1))
    with pytest.raises(ValueError, match="not by 'flops'"):
        flopsx.diff(profile, observe(lambda: None, detail="module"), by="flops")


def test_padding_is_no_work_so_removing_it_is_a_gain():
    one = flopsx.measure(linear(), batch())
    padded = replace(one, tokens=256, padding=0.75, wall_seconds=2.0)
    compared = flopsx.diff(
        padded, replace(one, tokens=64, padding=0.0, wall_seconds=1.0), per="token"
    )
    assert (compared.total.before.time, compared.total.after.time) == (2 / 64, 1 / 64)
