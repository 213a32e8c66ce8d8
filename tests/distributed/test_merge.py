"""Merging, on ranks whose times are given rather than measured."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import flopsx
from flopsx.cli.main import main
from flopsx.reports.formats.files import path_of_rank
from flopsx.result.caveat import Caveat
from flopsx.result.cost import Cost, PhaseCosts
from flopsx.result.environment import Environment
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.ranks import Collective, Lifetime, Rank, describe_ranks
from flopsx.result.steps import Excess, SlowStep, WarmUp
from tests.distributed.stack import Stack, inputs
from tests.helpers import ROOT, assert_consistent, run_python, train


def node(name, seconds=0.0, *children, params=0, calls=1):
    own = Cost(host_seconds=seconds)
    whole = sum((child.forward for child in children), own)
    params += sum(child.params for child in children)
    rest, sizes = [Cost()] * 3, (params, params, params, 4 * params)
    return Node(whole, *rest, name, "T", calls, *sizes, PhaseCosts(own, *rest), children, params)


def rank(number, size=4, *, a=1.0, b=1.0, waited=0.0, outside=0.0, job="j", **changes):
    """One step, in which `a` works and then waits, `b` works, and the loop takes `outside`."""
    model = node("", 0.0, node("a", a + waited, params=10), node("b", b, params=5))
    profile = flopsx.Profile(
        *(node("total", 0.0, model), (), (), (), 1, a + b + waited + outside, 0),
        collectives=(Collective("all_reduce", "a", "forward", size, 1, 40, waited, None),),
        rank=Rank(number, size, job),
    )
    return replace(profile, **changes)


def notes(text):
    return (Caveat("note", None, None, text),)


def saved(folder, profiles):
    paths = [str(folder / f"p{index}.json") for index in range(len(profiles))]
    for profile, path in zip(profiles, paths, strict=True):
        profile.save(path)
    return paths


def test_the_ranks_that_wait_are_not_blamed():
    ranks = [rank(0, waited=2.0), rank(1, b=1.5, waited=1.5), rank(2, b=3.0), rank(3, waited=2.0)]
    merged = flopsx.merge(ranks)
    assert merged.job.stragglers == ((2, 2.0, 0.5, "b", 2.0), (1, 0.5, 0.125, "b", 0.5))
    spreads = {each.module: each[1:] for each in merged.job.spreads}
    assert spreads["b"] == (4, (0, 1.0), (3, 1.0), (2, 3.0))
    assert spreads["a"] == (4, (0, 1.0), (1, 1.0), (3, 1.0))
    assert merged.collectives == (Collective("all_reduce", "a", "forward", 4, 4, 160, 5.5, None),)
    assert (merged.total.params, merged["a"].calls, merged.wall_seconds) == (15, 4, 4.0)
    shares = {each.kind: each.share for each in merged.analysis.findings}
    assert shares["communication"] == 5.5 / 16
    assert "outside" not in shares
    assert_consistent(merged)


def test_ranks_in_step_have_no_straggler():
    assert flopsx.merge([rank(0, 2, waited=0.1), rank(1, 2, b=1.1)]).job.stragglers == ()


def test_slow_data_loading_is_found_outside_the_model():
    merged = flopsx.merge([rank(0, 2, outside=2.0), rank(1, 2, waited=2.0)])
    assert merged.job.stragglers == ((0, 2.0, 0.5, None, 2.0),)


def test_a_slow_warm_up_makes_no_straggler_and_hides_none():
    def warm_up(*places):
        excesses = tuple(Excess(module, "forward", op, 8.0, 0.0) for module, op in places)
        return WarmUp(SlowStep(0, 9.0), 8.0, excesses=excesses)

    late = rank(0, 2, b=9.0, waited=1.0, warm_up=warm_up(("b", None)))
    waiting = rank(1, 2, b=2.0, waited=8.0, warm_up=warm_up(("a", None), ("a", "all_reduce")))
    assert flopsx.merge([late, waiting]).job.stragglers == ((1, 1.0, 1 / 3, "b", 1.0),)


def test_a_renamed_stage_takes_its_warm_up_along():
    def stage(number, seconds, params, **changes):
        total = node("total", 0.0, node("", 0.0, node("1", seconds, params=params)))
        place = Rank(number, 2, "j", (number,))
        return rank(number, 2, total=total, collectives=(), rank=place, **changes)

    warm_up = WarmUp(SlowStep(0, 9.0), 1.0, excesses=(Excess("1", "forward", None, 8.0, 0.0),))
    job = flopsx.merge([stage(0, 1.0, 10), stage(1, 9.0, 20, warm_up=warm_up)])
    assert [each.module for each in job.warm_up.excesses] == ["1@stage1"]


def test_ranks_are_compared_by_the_step():
    merged = flopsx.merge([rank(0, 2), rank(1, 2, a=2.0, b=2.0, steps=2)])
    assert merged.job.stragglers == ()
    assert "different numbers of steps, from 1 (rank 0) to 2" in merged.notes[0]


def test_a_stage_that_holds_the_whole_model_counts_what_it_runs():
    def stage(number):
        parts = [node(name, params=10, calls=int(i == number)) for i, name in enumerate("ab")]
        total = node("total", 0.0, node("", 0.0, *parts))
        return rank(number, 2, total=total, rank=Rank(number, 2, "j", (number,)))

    merged = flopsx.merge([stage(0), stage(1)])
    assert (merged.total.params, merged.notes) == (20, ())


@pytest.mark.parametrize(("stored", "kinds"), [(8, ["unknown shards"]), (4, [])])
def test_plain_shards_within_those_of_fsdp_are_not_known(stored, kinds):
    """FSDP over two of four ranks leaves half of the weights on each, and DTensors a quarter."""
    names = ("all_gather", "all_reduce")
    rows = tuple(Collective(name, "a", "forward", 2, 1, 40, 0.0, None) for name in names)
    total = replace(node("total", 0.0, node("a", params=16)), local_params=stored)
    merged = flopsx.merge(rank(n, total=total, collectives=rows) for n in range(4))
    assert [each.kind for each in merged.caveats] == kinds


def test_stages_keep_their_order_whichever_is_given_first():
    def stage(number, name):
        total = node("total", 0.0, node("", 0.0, node(name, params=10)))
        return rank(number, 2, total=total, collectives=())

    assert list(flopsx.merge([stage(1, "y"), stage(0, "z")])) == ["", "z", "y"]


def test_shapes_that_differ_on_every_rank_do_not_grow_the_table(tmp_path):
    def product(n):
        shapes = ((n + 1, 2), (2, 2))
        return Op("mm", "a", "forward", "float32", "cpu", shapes, "exact", 1, 3, 6, 9, 0, 1.0, None)

    merged = flopsx.merge(saved(tmp_path, [rank(n, 40, ops=(product(n),)) for n in range(40)]))
    assert [op.calls for op in merged.ops] == [1] * 16 + [24]
    assert (merged.ops[0].shapes, sum(op.macs for op in merged.ops)) == (((1, 2), (2, 2)), 120)


def product(rows, calls=1, name="mm"):
    counts = (calls, *(each * calls for each in (3, 6, 9, 0)))
    return Op(name, "a", "forward", "float32", "cpu", ((rows, 2),), "exact", *counts, 1.0, None)


def test_a_shape_that_dominates_on_late_ranks_has_its_row():
    def ops(n):
        rare = tuple(product(1000 + 16 * n + each) for each in range(16))
        return (*rare, product(7, calls=50)) if n >= 30 else rare

    merged = flopsx.merge([rank(n, 100, ops=ops(n)) for n in range(100)])
    calls = {op.shapes: op.calls for op in merged.ops}
    assert (len(calls), calls[((7, 2),)], calls[None]) == (18, 70 * 50, 99 * 16)


def test_one_rank_keeps_all_its_shapes():
    ops = tuple(map(product, range(60)))
    assert flopsx.merge([rank(0, 1, ops=ops)]).ops == ops


def test_ranks_may_each_have_ops_of_their_own(tmp_path):
    ranks = [rank(n, 50, ops=(product(1), product(1, name=f"op{n % 40}"))) for n in range(50)]
    calls = {op.name: op.calls for op in flopsx.merge(saved(tmp_path, ranks)).ops}
    assert calls == {"mm": 50} | {f"op{n}": 2 if n < 10 else 1 for n in range(40)}


@pytest.mark.parametrize("distinct", [1, 3, 100])
def test_sums_are_exact_over_more_ranks_than_are_added_at_once(tmp_path, distinct):
    def ops(n):
        plain = product(0, n, "add")._replace(shapes=None, kernel_seconds=0.5 if n > 70 else None)
        return plain, product(n % distinct + 1, calls=2)

    merged = flopsx.merge(saved(tmp_path, [rank(n, 100, a=n, ops=ops(n)) for n in range(100)]))
    plain, *shaped = merged.ops
    assert (plain.calls, plain.kernel_seconds) == (4950, 29 * 0.5)
    assert merged["a"].forward.host_seconds == 4950
    expected = {1: [200], 3: [68, 66, 66], 100: [2] * 16 + [168]}[distinct]
    assert [op.calls for op in shaped] == expected


def test_a_row_keeps_its_group_only_if_all_its_calls_share_one():
    def calls(n):
        row = Collective("all_reduce", "a", "forward", 4, 1, 40, 0.0, None)
        in_pairs = row._replace(group_size=2, group=f"{1 + n // 2}", sequence=3)
        return row._replace(group="0", sequence=6 if n == 2 else 7), in_pairs

    merged = flopsx.merge([rank(n, collectives=calls(n)) for n in range(4)])
    found = [(row.group_size, row.calls, row.group, row.sequence) for row in merged.collectives]
    assert found == [(4, 4, "0", 7), (2, 4, None, None)]


def test_no_kind_of_caveat_is_lost_among_many():
    common = [Caveat("common", None, None, f"Note {n}.") for n in range(30)]
    rare = Caveat("rare", 3, "a", "Three were lost.")
    merged = flopsx.merge(
        [replace(rank(0, 2), caveats=tuple(common)), replace(rank(1, 2), caveats=(*common, rare))]
    )
    assert merged.caveats[:20] == (
        *common[:19],
        Caveat("rare", 3, "a", "On rank 1: Three were lost."),
    )
    assert merged.notes[20:] == ("The ranks' own profiles have 11 more notes.",)


def test_files_and_profiles_merge_alike_and_the_result_can_be_saved(tmp_path):
    ranks = [
        rank(n, b=1.0 + n, regions=(node("r", 0.5),), caveats=notes("x") * n) for n in range(4)
    ]
    merged = flopsx.merge(saved(tmp_path, ranks))
    assert merged == flopsx.merge(ranks)
    assert (merged["r"].calls, merged["r"].forward.host_seconds) == (4, 2.0)
    assert merged.notes == ("On ranks 1-3: x",)
    merged.save(tmp_path / "job.json")
    assert flopsx.load(tmp_path / "job.json") == merged


@pytest.mark.parametrize("layout", ["as saved", "indented", "spaced times", "defaults left out"])
def test_real_files_give_what_their_profiles_give(tmp_path, layout):
    """Ranks with equal tables take a short cut, and the odd one among them must not."""
    model = Stack()
    ranks = [
        replace(
            train(model, inputs(5 if n == 3 else 4)), rank=Rank(n, 6, "j"), caveats=notes(f"{n}")
        )
        for n in range(6)
    ]
    paths = saved(tmp_path, ranks)
    for path in map(Path, paths):
        text = path.read_text()
        rewritten = {
            "as saved": text,
            "indented": json.dumps(json.loads(text), indent=1),
            "spaced times": text.replace('host_seconds":', 'host_seconds": '),
            "defaults left out": text.replace('"job":null,', ""),
        }
        assert (rewritten[layout] == text) == (layout == "as saved")
        path.write_text(rewritten[layout])
    assert flopsx.merge(paths) == flopsx.merge(ranks)
    assert flopsx.merge(paths)["head"].forward.macs == (5 * 4 + 5) * 8 * 8


def test_unlike_devices_have_no_common_peak():
    cards = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"]
    ranks = [rank(n, 2, environment=Environment("cuda", cards[n])) for n in range(2)]
    assert all(each.analysis.peaks for each in ranks)
    assert flopsx.merge(ranks).analysis.peaks is None


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([], "no profiles"),
        ([rank(0)], "ranks 1-3 of 4 are missing.*partial=True"),
        ([rank(0), rank(1), rank(0)], r"rank 0 is given twice, as profiles\[0\] and as .*\[2\]"),
        ([rank(0), rank(1, 2)], "different jobs, one of 4 ranks and one of 2"),
        ([rank(0, 2), rank(1, 2, job="k")], "different jobs: they were not launched together"),
        ([rank(0, rank=None)], "not taken in a distributed job"),
        ([rank(4)], "rank 4 of 4"),
        ([rank(0, 10**12)], "damaged: its world_size is 1,000,000,000,000"),
        ([flopsx.merge([rank(0, 1)])], "merged already"),
    ],
)
def test_what_is_not_one_whole_job_is_refused(ranks, message):
    with pytest.raises(ValueError, match=message):
        flopsx.merge(ranks)


def test_launches_with_the_same_id_are_told_apart_by_their_times():
    def launched(host, started):
        lives = Lifetime("a", 100.0, 200.0), Lifetime(host, started, 300.0)
        return flopsx.merge(rank(n, 2, lifetime=life) for n, life in enumerate(lives))

    assert launched("a", 199.0).notes == launched("b", 201.0).notes == ()
    assert [each.kind for each in launched("b", 250.0).caveats] == ["different launches"]
    with pytest.raises(ValueError, match=r"profiles\[0\] and profiles\[1\] are from different"):
        launched("a", 201.0)


@pytest.mark.parametrize("given", ["p.json", rank(0), [3]])
def test_other_arguments_are_refused(given):
    with pytest.raises(TypeError, match=r"merge\(\) takes"):
        flopsx.merge(given)


@pytest.mark.parametrize(
    ("key", "field", "value"),
    [
        ("nodes", "calls", -1),
        ("nodes", "params", "many"),
        ("nodes", "parent", 9),
        ("nodes", "forward.host_seconds", float("nan")),
        ("nodes", "calls", 10**70),
        *(("nodes", "forward.macs", each) for each in ("", [], 0.5, False)),
        ("collectives", "module", "nowhere"),
        ("collectives", "bytes", 0.5),
        ("collectives", "group_size", "all"),
        ("collectives", "name", ["x"]),
    ],
)
def test_a_damaged_file_is_named(tmp_path, key, field, value):
    paths = saved(tmp_path, [rank(0, 2), rank(1, 2)])
    document = json.loads((tmp_path / "p1.json").read_text())
    column = document[key].setdefault(field, [0] * len(document[key]["name"]))
    column[-1] = value
    (tmp_path / "p1.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=rf"p1.json is damaged: {key}\[\d\].{field}"):
        flopsx.merge(paths)


@pytest.mark.parametrize("time", ["1e999", "1.2.3", "-1.0"])
def test_a_damaged_time_is_found_among_files_that_are_alike(tmp_path, time):
    paths = saved(tmp_path, [rank(n, b=1.25) for n in range(4)])
    last = Path(paths[-1])
    last.write_text(last.read_text().replace(",1.25]", f",{time}]"))
    with pytest.raises(ValueError, match=r"p3.json is .*damaged"):
        flopsx.merge(paths)


def test_the_command_merges_a_part_only_when_asked(tmp_path, capsys):
    paths = saved(tmp_path, [rank(0), rank(2)])
    assert main(["merge", *paths]) == 2
    assert "ranks 1, 3 of 4 are missing" in capsys.readouterr().err
    assert main(["merge", "--partial", *paths, "-o", paths[0]]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert main(["merge", "--partial", *paths]) == 0
    report = capsys.readouterr().out
    assert "on 2 of 4 ranks" in report
    assert "ranks 1, 3 of 4 are missing" in report


def test_the_command_shows_its_progress(tmp_path, capsys):
    paths = saved(tmp_path, [rank(n, 128) for n in range(128)])
    arguments = ["merge", *paths, "-o", str(tmp_path / "job.json")]
    assert main(arguments) == 0
    assert "merged 128 of 128 files" in capsys.readouterr().err

    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "flopsx", *arguments]
    subprocess.run(command, cwd=ROOT, stderr=terminal, env={"TERM": "xterm"}, check=True)
    drawn = os.read(screen, 2**16).decode(errors="replace")
    os.close(screen)
    os.close(terminal)
    assert "merging" in drawn
    assert "128/128" in drawn


def test_merging_needs_no_torch(tmp_path):
    paths = saved(tmp_path, [rank(0, 1)])
    code = f"import sys, flopsx; str(flopsx.merge({paths!r})); print('torch' in sys.modules)"
    assert run_python(code).stdout == "False\n"


def test_ranks_and_their_files_are_named_briefly():
    assert describe_ranks([7, 0, 1, 2]) == "ranks 0-2, 7"
    assert describe_ranks(range(0, 40, 2)).endswith("12, 14 and 12 more")
    names = [path_of_rank(each, 3) for each in ("a.b/p.json", "p.1.HTML", "p.speedscope.json")]
    assert names == ["a.b/p.rank3.json", "p.1.rank3.HTML", "p.rank3.speedscope.json"]
