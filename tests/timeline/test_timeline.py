import json
import mmap
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from flopsx.cli.main import main
from tests.helpers import Calls, batch, linear, observe, run_python
from tests.timeline.reading import as_rank, paths, slices_in, slices_of


def run(steps, model=None, step=None, **options):
    model = model or nn.Sequential(linear())
    with flopsx.profile(model, **options) as profiler:
        for index in range(steps):
            model(batch())
            if step:
                step(index)
            profiler.step()
    return profiler.result()


def numbers(profile):
    return [step.number for step in profile.timelines[0].steps]


def test_ops_lie_in_their_modules_and_phases():
    model = nn.Sequential(linear(), nn.Sequential(nn.Tanh(), linear(16, 2)))
    optimizer, x, gradient = torch.optim.SGD(model.parameters()), batch(), torch.ones(4, 2)

    def step():
        model(x).backward(gradient)
        optimizer.step()

    slices = slices_of(observe(step, model, timeline=1))
    forward, backward = ("forward", "Sequential"), ("backward", "Sequential")
    assert paths(slices, "op") == [
        (*forward, "0", "aten::mm"),
        (*forward, "1", "1.0", "aten::tanh"),
        (*forward, "1", "1.1", "aten::mm"),
        *[(*backward, "1", "1.1", "aten::mm")] * 2,
        (*backward, "1", "1.0", "aten::tanh_backward"),
        (*backward, "0", "aten::mm"),
        *[("optimizer", "aten::add_")] * 2,
    ]
    assert paths(slices, "phase") == [("forward",), ("backward",), ("optimizer",)]
    first = next(each for each in slices if each.kind == "op")
    assert first.arguments == {"module": "0", "phase": "forward", "shapes": "[4×8] [8×16]"}


def test_slices_have_the_calls_and_the_times_of_the_tables():
    model = Calls(lambda self, x: [self.inner(x) for _ in range(3)], inner=linear())
    profile = run(4, model, timeline=4)
    slices = slices_of(profile)
    inner = [each.duration for each in slices if each.path[-1] == "inner"]
    assert len(inner) == 12
    assert sum(inner) == pytest.approx(profile["inner"].forward.host_seconds * 1e6, abs=2, rel=1e-3)
    calls = Counter()
    for op in profile.ops:
        calls[op.name] += op.calls
    assert Counter(path[-1] for path in paths(slices, "op")) == calls


def test_the_last_steps_are_kept_and_a_stall_long_before_them():
    stall = [0.0]
    model = Calls(lambda self, x: self.nap(x), nap=Calls(lambda _, x: time.sleep(stall.pop())))
    profile = run(300, model, lambda index: stall.append(0.3 * (index == 39)), timeline=3)
    steps = profile.timelines[0].steps
    assert numbers(profile)[-3:] == [297, 298, 299]
    assert [each.is_slowest for each in steps if each.number == 40] == [True]
    assert sum(each.is_slowest for each in steps) == 5
    assert all(each.is_slowest for each in steps[:-3])
    slices = slices_of(profile)
    (step,) = (each for each in slices if each.path == ("step 40",))
    nap = max((each for each in slices if each.path[-1] == "nap"), key=lambda each: each.duration)
    assert step.start < nap.start < nap.start + 3e5 <= step.start + step.duration
    assert len(paths(slices, "module")) == 2 * len(steps)
    assert step.arguments["lost time"] == "in nap (forward)"


def test_only_observed_steps_are_kept():
    profile = run(12, skip=2, every=4, timeline=10)
    assert numbers(profile) == [2, 6, 10]
    assert paths(slices_of(profile), "module").count(("forward", "Sequential", "0")) == 3


def test_measure_keeps_its_repeats_and_not_its_warm_up():
    profile = flopsx.measure(linear(), batch(), warmup=2, repeat=3, timeline=5)
    assert numbers(profile) == [2, 3, 4]
    assert paths(slices_of(profile), "op") == [("forward", "Linear", "aten::mm")] * 3


def test_a_result_on_the_way_takes_nothing_from_the_next():
    model = linear()
    with flopsx.profile(model, timeline=5) as profiler, flopsx.region("loop"):
        for index in range(3):
            model(x := torch.empty(4, 8))
            assert len(paths(slices_of(profiler.result()), "op")) == 2 * index + 1
            model(x)
            profiler.step()
    found = paths(slices_of(profiler.result()), "op")
    assert found == [("loop", "forward", "Linear", "aten::mm")] * 6


def test_recomputation_is_a_phase_and_modules_alone_have_no_ops():
    model = Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=True), inner=linear())
    profile = observe(
        lambda: model(batch(True)).sum().backward(), model, detail="module", timeline=1
    )
    slices = slices_of(profile)
    assert paths(slices, "op") == []
    inner = [path[0] for path in paths(slices, "module") if path[-1] == "inner"]
    assert inner == ["forward", "recompute", "backward"]


def test_each_thread_has_a_track_even_one_that_takes_over_from_another():
    model, x = linear(), batch()

    def work():
        model(x)
        for calls in (2, 3):
            thread = threading.Thread(target=lambda n=calls: [model(x) for _ in range(n)])
            thread.start()
            thread.join()

    with torch.no_grad():
        slices = slices_of(observe(work, model, timeline=1))
    tracks = Counter(each.track for each in slices if each.kind == "op")
    assert (tracks.pop("MainThread"), sorted(tracks.values())) == (1, [2, 3])


def test_a_collective_is_a_slice_of_its_rank():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = Calls(lambda self, x: dist.all_reduce(x))
    dist.init_process_group("fake", rank=2, world_size=4, store=FakeStore())
    try:
        slices = slices_of(run(1, model, timeline=1))
    finally:
        dist.destroy_process_group()
    found = next(each for each in slices if each.kind == "collective")
    assert (found.process, found.path) == ("rank 2", ("forward", "Calls", "all_reduce"))
    assert found.arguments["group"] == "4 ranks"


@pytest.mark.parametrize("from_files", [False, True])
def test_merged_ranks_stand_side_by_side_on_one_clock(from_files, tmp_path):
    first = run(1, timeline=1)
    time.sleep(0.05)
    given = ranks = [as_rank(run(2, timeline=2), 1, 2), as_rank(first, 0, 2)]
    if from_files:
        given = [tmp_path / f"{number}.json" for number in range(2)]
        for rank, path in zip(ranks, given, strict=True):
            rank.save(path)
    steps = [each for each in slices_of(flopsx.merge(given)) if each.kind == "step"]
    assert [each.process for each in steps] == ["rank 0", "rank 1", "rank 1"]
    assert steps[1].start >= steps[0].start + steps[0].duration + 5e4


def test_a_merge_of_too_many_slices_keeps_the_first_ranks(monkeypatch):
    profile = run(1, timeline=1)
    monkeypatch.setattr("flopsx.combine.timelines.MOST_SLICES", 2 * profile.timelines[0].slices)
    merged = flopsx.merge([as_rank(profile, number, 5) for number in (4, 2, 1, 3, 0)])
    assert [each.rank for each in merged.timelines] == [0, 1]
    assert "leaves out 3 of the ranks, from rank 2 on" in " ".join(merged.notes)


def test_it_is_saved_and_becomes_a_trace_without_torch(tmp_path):
    name = '"}]\x1b\udc80'
    profile = run(2, nn.Sequential(), lambda _: flopsx.region(name)(batch)(), timeline=2)
    profile.save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json") == profile
    run_python(
        f"""
        import sys
        sys.modules["torch"] = None
        from flopsx.cli.main import main
        sys.exit(main(["report", "{tmp_path}/p.json", "-o", "{tmp_path}/p.trace.json"]))
        """
    )
    assert slices_in(tmp_path / "p.trace.json") == slices_of(profile)
    assert paths(slices_of(profile), "region") == [('"}]\\x1b\\udc80',)] * 2


@pytest.mark.parametrize(("column", "value"), [("labels", [99]), ("starts", [])])
def test_a_damaged_timeline_is_refused(column, value, tmp_path, capsys):
    observe(batch, timeline=1).save(path := tmp_path / "p.json")
    document = json.loads(path.read_text())
    document["timelines"][0]["tracks"][0][column] = value
    path.write_text(json.dumps(document))
    assert main(["report", str(path)]) == 2
    assert "timeline is damaged" in capsys.readouterr().err


def test_a_trace_needs_a_timeline_and_leaves_no_file_without_one(tmp_path):
    profile = run(1)
    assert profile.timelines == ()
    with pytest.raises(ValueError, match="timeline=N"):
        profile.save(tmp_path / "p.trace.json")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("given", [-1, 10**9, True, 2.5, "3"])
def test_a_wrong_number_of_steps_is_refused(given):
    with pytest.raises((TypeError, ValueError), match="timeline must be"):
        flopsx.profile(timeline=given)


def test_the_timeline_changes_no_count():
    def counts(profile):
        return [op._replace(host_seconds=0) for op in profile.ops]

    assert counts(run(3, timeline=2)) == counts(run(3))


def test_run_finds_the_steps_and_leaves_evaluation_out(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for index in range(4):
    model.train()
    model(torch.empty(4, 8)).sum().backward()
    optimizer.step()
    if index % 2:
        with torch.no_grad():
            model.eval()(torch.empty(7, 8))
"""
    )
    arguments = ["run", "-q", "-o", f"{tmp_path}/p.trace.json", f"{tmp_path}/job.py"]
    run_python(f"from flopsx.cli.main import main; main({arguments!r})")
    slices = slices_in(tmp_path / "p.trace.json")
    assert paths(slices, "step") == [(f"step {index}",) for index in range(4)]
    products = [each.arguments["shapes"] for each in slices if each.path[-1] == "aten::addmm"]
    assert products == ["[4×8] [8×8]"] * 4
    assert paths(slices, "phase").count(("optimizer",)) == 4


def test_a_step_without_end_is_cut_with_a_note():
    x = torch.ones(1)
    with flopsx.profile(timeline=1) as profiler, flopsx.region("long"):
        for _ in range(2**18 + 1000):
            x.neg_()
    profile = profiler.result()
    assert (profile.timelines[0].slices, profile.ops[0].calls) == (2**18, 2**18 + 1000)
    (caveat,) = profile.caveats
    assert (caveat.kind, caveat.count) == ("long step in timeline", 1001)  # with the region's stay


@pytest.mark.parametrize("steps", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_the_steps(steps):
    model, x, sizes = nn.Sequential(nn.Tanh()), torch.ones(1), []
    with flopsx.profile(model, timeline=50) as profiler:
        for count in (5000, steps):
            for _ in range(count):
                model(x)
                profiler.step()
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    assert sizes[1] - sizes[0] < 300_000  # four events of each step would take 4.8 MB or more
    assert numbers(profiler.result())[-50:] == list(range(steps + 4950, steps + 5000))
