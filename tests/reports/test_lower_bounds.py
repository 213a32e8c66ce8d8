"""Every output marks a rate or an MFU that lacks some work, and only such a one."""

import contextlib
from dataclasses import replace

import pytest
import torch

import flopsx
from flopsx.cli.main import main
from flopsx.deepspeed.profiler import get_model_profile
from tests.counting.libraries import library_op
from tests.helpers import Calls, batch, linear
from tests.traces.written import one_product


@contextlib.contextmanager
def model_with(uncounted):
    with library_op("vendor::gemm", "(Tensor a) -> Tensor", torch.empty_like) as gemm:
        last = (lambda x: gemm(a=x.detach())) if uncounted else torch.relu
        yield Calls(lambda self, x: last(self.layer(x)), layer=linear())


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    found = {}
    for name, uncounted in (("whole", False), ("partial", True)):
        trace = one_product()
        if uncounted:
            trace.run("vendor::gemm", 30, 75, 10, [64, 32])
        folder = tmp_path_factory.mktemp(name)
        found[uncounted] = folder / f"{name}.json"
        trace.load(folder).with_peaks("bf16=1G").save(found[uncounted])
    return found


def written(folder, suffix, *arguments):
    output = folder / f"report.{suffix}"
    assert main(["report", *map(str, arguments), "-o", str(output)]) == 0
    return " ".join(output.read_text("utf-8").split())


@pytest.mark.parametrize("uncounted", [False, True])
@pytest.mark.parametrize("suffix", ["txt", "md", "tex", "csv", "html", "speedscope.json"])
def test_a_report_says_at_least(paths, tmp_path, suffix, uncounted):
    text = written(tmp_path, suffix, paths[uncounted])
    # 2 × 64 × 32 × 16 FLOPs in 100 µs
    mark = "at least " * uncounted
    assert f"Achieved {mark}655M FLOP/s" in text
    assert f"MFU {mark}65.5%, HFU {mark}65.5%" in text


@pytest.mark.parametrize("uncounted", [False, True])
def test_a_table_without_its_summary_is_marked_too(paths, tmp_path, uncounted):
    arguments = paths[uncounted], "--columns", "rate"
    assert (r"$\geq$FLOP/s" in written(tmp_path, "tex", *arguments)) is uncounted
    assert ("at least 655M FLOP/s" in written(tmp_path, "csv", *arguments)) is uncounted


@pytest.mark.parametrize(
    ("suffix", "heading"), [("txt", "≥FLOP/s"), ("md", "≥FLOP/s (partial)"), ("tex", r"$\geq$FLOP")]
)
def test_side_by_side_marks_the_profile_that_lacks_work(paths, tmp_path, suffix, heading):
    text = written(tmp_path, suffix, *paths.values(), "--columns", "rate")
    assert (text.count(heading), text.count("are lower bounds")) == (1, 1)
    assert text.index("partial:") < text.index("are lower bounds")
    assert heading[:8] in written(tmp_path, suffix, *paths.values(), "--columns=rate", "--depth=0")


def test_side_by_side_in_a_spreadsheet(paths, tmp_path):
    assert "are lower bounds" in written(tmp_path, "csv", *paths.values(), "--columns", "rate")


def test_a_diff_names_the_side_that_lacks_work(paths, capsys):
    assert main(["diff", *map(str, paths.values())]) == 0
    assert (
        "After: Not counted, because flopsx has no formula for them: vendor::gemm."
        in capsys.readouterr().out
    )


def test_one_rank_makes_the_job_a_lower_bound(tmp_path):
    traces = [one_product(rank=rank) for rank in range(2)]
    traces[1].run("vendor::gemm", 30, 75, 10, [64, 32])
    job = flopsx.merge([each.save(tmp_path, f"{rank}.json") for rank, each in enumerate(traces)])
    assert "MFU at least 65.5%" in " ".join(job.with_peaks("bf16=1G").report().split())


def test_an_op_whose_formula_failed_may_have_had_macs(paths):
    profile = flopsx.load(paths[True])
    ops = tuple(op._replace(family="custom") if not op.macs else op for op in profile.ops)
    assert "MFU at least" in " ".join(replace(profile, ops=ops).report().split())


def test_the_log_marks_the_windows_that_lack_work():
    logs = []
    with model_with(uncounted=True) as model:
        log = lambda scalars, _: logs.append(scalars["flopsx/is_lower_bound"])  # noqa: E731
        with flopsx.profile(model, log=log, log_every=1) as profiler:
            for module in (model.layer, model, model.layer):
                module(batch())
                profiler.step()
    assert logs == [0, 1, 0]


@pytest.mark.parametrize("uncounted", [False, True])
def test_deepspeeds_report(capsys, uncounted):
    with model_with(uncounted) as model:
        get_model_profile(model, args=[batch()])
    lines = capsys.readouterr().out.splitlines()
    (rate,) = (line for line in lines if line.startswith("fwd FLOPS"))
    assert rate.endswith("FLOPS" + " (lower bound)" * uncounted)
    assert any("are lower bounds" in line for line in lines) is uncounted
