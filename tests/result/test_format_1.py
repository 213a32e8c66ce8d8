"""Files that earlier releases wrote open whole."""

import json

import pandas
import pytest

import flopsx
from tests.helpers import assert_consistent
from tests.result.old_files import OLD_FILES, assert_has_all_of
from tests.result.samples import FORMAT_1


def old(name):
    return flopsx.load(OLD_FILES / f"{name}.json")


@pytest.mark.parametrize("path", [FORMAT_1, *sorted(OLD_FILES.iterdir())], ids=lambda p: p.stem)
def test_every_value_is_read_and_survives_a_smaller_file_of_format_2(path, tmp_path):
    profile = flopsx.load(path)
    assert_has_all_of(profile, path)
    profile.save(tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text())["version"] == 2
    assert (tmp_path / "p.json").stat().st_size < 0.75 * path.stat().st_size
    again = flopsx.load(tmp_path / "p.json")
    assert (again, str(again)) == (profile, str(profile))


def test_counts_and_given_peaks():
    profile = flopsx.load(FORMAT_1)
    assert_consistent(profile)
    assert (profile.steps, profile["first"].forward.macs, profile["second"].params) == (2, 1024, 32)
    assert profile["step"].calls == 2
    assert [each.name for each in profile.unused_parameters] == ["spare.weight"]
    assert dict(profile.hardware.flops) == {"float32": 100e9}
    assert not profile.hardware.has_queue  # it ran on a CPU


def test_memory_and_timelines(tmp_path):
    profile = old("training")
    assert (profile.hardware.memory_bytes, profile.samples, profile.tokens) == (2**33, 48, 384)
    assert profile.memory.by_kind["parameters"] > 0
    profile.save(tmp_path / "p.trace.json")
    assert "aten::mm" in (tmp_path / "p.trace.json").read_text()
    assert (
        "563 TB was asked for in layer 1 (forward)"
        in old("out-of-memory").analysis.findings[0].text
    )


def test_an_early_file_that_names_a_card_gets_the_rest_of_its_figures():
    profile = old("early-card")
    assert profile.with_peaks("bf16=100T").hardware.link == 450e9
    reasons = {each.name: each.reason for each in profile.unused_parameters}
    assert reasons == {
        "second.weight": "only some steps use it",
        "spare.weight": "its module never ran",
    }


def test_the_time_of_recompiles_becomes_a_field():
    profile = old("recompiles")
    (caveat,) = (each for each in profile.caveats if each.kind == "recompile time")
    assert profile.recompile_seconds == caveat.count / 1000 > 0
    assert f"3 times, for {caveat.count / 1000:.1f} s" in profile.analysis.findings[0].text


def test_transfers_become_part_of_their_collectives():
    """In each of two steps, the ranks all-reduce for 30 and 10 ms, and multiply for 4 and 24 ms."""
    job = old("kernels.job")
    (row,) = job.transfers
    assert job.collectives == (row,)
    assert (row.calls, row.kernel_seconds) == (4, pytest.approx(0.08))
    assert (row.group, row.sequence) == (None, None)
    frame = pandas.DataFrame(job.ops).set_index("name")
    assert frame.kernel_seconds["aten::mm"] == pytest.approx(0.056)


def test_old_ranks_merge_as_they_did_even_beside_new_ones(tmp_path):
    old("kernels.rank1").save(tmp_path / "new.json")
    merged = flopsx.merge([OLD_FILES / "kernels.rank0.json", tmp_path / "new.json"])
    assert_has_all_of(merged, OLD_FILES / "kernels.job.json")


@pytest.mark.parametrize(
    ("name", "macs", "family"),
    [
        ("aten::mm", 8, "product"),
        ("aten::add_", 0, "pointwise"),
        ("aten::_amp_update_scale_", 0, "pointwise"),
        ("aten::_amp_foreach_non_finite_check_and_unscale_", 0, "pointwise"),
        ("aten::_fused_adamw_", 0, "optimizer"),
        ("inductor::cpp_fused_add_0", 0, "fused"),
        ("kernel::ncclDevKernel_AllReduce", 0, None),
        ("graph::replay", 0, None),
    ],
)
def test_an_op_gets_its_family(name, macs, family, tmp_path):
    document = json.loads(FORMAT_1.read_text())
    document["ops"][0].update(name=name, macs=macs)
    (tmp_path / "p.json").write_text(json.dumps(document))
    assert flopsx.load(tmp_path / "p.json").ops[0].family == family


def test_custom_ops_and_the_ops_of_a_plan_get_their_families():
    families = {op.name: op.family for op in old("custom-ops").ops}
    found = [families[name] for name in ("my::other", "my::mm_attention", "region::r")]
    assert found == ["custom", None, "declared"]
    plan = old("plan").plan
    for ops in (plan.prefill_ops, plan.decode_ops):
        assert {op.family for op in ops if op.macs} == {"product", "attention"}
