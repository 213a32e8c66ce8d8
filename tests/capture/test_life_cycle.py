"""An error at any line of flopsx's own leaves nothing behind."""

import contextlib
import gc
import random
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import flopsx
from flopsx.deepspeed import get_model_profile
from tests.capture.internals import context_of
from tests.helpers import ROOT, batch, linear, observe, run_python

PACKAGE = str(ROOT / "flopsx")


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@contextlib.contextmanager
def raising_at(line, error, seen):
    """Raises at the first visit of `line`, and adds every line that runs to `seen`."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            place = (frame.f_code.co_filename, frame.f_lineno)
            seen[place] = visit = seen.get(place, 0) + 1
            if (place, visit) == line:
                raise error
        return trace

    sys.settrace(trace)
    try:
        yield
    except error:
        pass
    finally:
        sys.settrace(None)


def process_state(model):
    wrapped = (checkpoint._CheckpointFrame.__init__, vars(torch.distributed.Work)["wait"])
    return (
        *(wrapped, list(sys.meta_path), gc.isenabled(), torch.is_grad_enabled()),
        *(list(gc.callbacks), torch.utils.data.DataLoader.__iter__, set(vars(nn.Module))),
        *(random.getstate(), torch.get_rng_state().tolist()),
        [(each.training, id(each.running_mean)) for each in model[1:2]],
        [id(each.grad) for each in model.parameters()],
    )


def in_a_block(model, x):
    with flopsx.profile(model, every=2) as profiler:
        for _ in range(2):
            model[0](x)
            profiler.step()
        profiler.result()


def by_hand(model, x):
    profiler = flopsx.profile(model).start()
    profiler.stop()
    profiler.start()
    profiler.stop()
    profiler.result()


def measuring(model, x):
    flopsx.measure(model, x, backward=True)


def through_the_drop_in(model, x):
    get_model_profile(model, args=[x], print_profile=False)


@pytest.mark.filterwarnings("ignore:flopsx", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("use", "error"),
    [
        (in_a_block, KeyboardInterrupt),
        pytest.param(in_a_block, MemoryError, marks=pytest.mark.slow),
        (by_hand, KeyboardInterrupt),
        (measuring, KeyboardInterrupt),
        pytest.param(through_the_drop_in, KeyboardInterrupt, marks=pytest.mark.slow),
    ],
)
def test_an_error_at_each_line_in_turn(use, error):
    model, x = nn.Sequential(linear(), nn.BatchNorm1d(16), nn.Dropout()), batch()
    model(x).sum().backward()
    use(model, x)
    before, visits = process_state(model), {}
    with raising_at(None, error, visits):
        use(model, x)
    assert len(visits) > 500
    for line in {(place, visit) for place, last in visits.items() for visit in (1, last)}:
        with raising_at(line, error, {}):
            use(model, x)
        assert process_state(model) == before, line
        assert observe(lambda: model[0](x)).total.forward.macs == 512, line


def test_a_result_that_was_interrupted_does_not_disturb_the_profile():
    model, x, visits = nn.Sequential(linear()), batch(), {}
    with flopsx.profile(model) as profiler:
        with raising_at(None, KeyboardInterrupt, visits):
            profiler.result()
        for place in visits:
            with raising_at((place, 1), KeyboardInterrupt, {}):
                profiler.result()
            thread = threading.Thread(target=flopsx.region("other")(model), args=[x])
            thread.start()
            thread.join()
            model(x)
    assert profiler.result()["0"].forward.macs == 2 * 512 * len(visits)


def test_a_region_of_an_earlier_profile_does_not_reach_the_next():
    with flopsx.profile() as first:
        number = context_of(first).sites.of_region("stale")
    with flopsx.profile() as second:
        assert context_of(first).recording.enter_region(number) == 0
    assert second.result().regions == ()


def test_regions_and_modules_stay_open_across_a_restart():
    model = linear()
    with flopsx.profile(model) as profiler:
        with flopsx.region("outer"):
            with flopsx.region("closed meanwhile"):
                model(batch())
                profiler.stop()
            model(batch())
            profiler.start()
            model(batch())
        model(batch())
    profile = profiler.result()
    assert [profile[name].forward.macs for name in ("closed meanwhile", "outer", "")] == [
        *(512, 1024, 1536)
    ]


def test_the_collector_is_never_switched_off(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("the collector was switched off"))
    assert flopsx.measure(linear(), batch())[""].forward.macs == 512


def test_an_exit_handler_of_any_age_can_go_on_profiling():
    run = run_python("""
        import atexit
        def last():
            model(torch.ones(4, 8))
            profile = profiler.result()
            print(profile[""].forward.macs, profile.wall_seconds > 0)
        atexit.register(last)
        import torch, flopsx
        model = torch.nn.Linear(8, 16)
        profiler = flopsx.profile(model).start()
        model(torch.ones(4, 8))
    """)
    assert (run.stdout, run.stderr) == ("1024 True\n", "")


def test_a_wrapper_that_another_library_has_wrapped_goes_idle(monkeypatch):
    graphs, calls = torch.cuda.CUDAGraph, []
    monkeypatch.setattr(graphs, "replay", lambda _: calls.append("torch"))
    for _ in range(2):
        with flopsx.profile():
            graphs.replay = lambda graph, inner=graphs.replay: inner(graph)
    assert [op.calls for op in observe(lambda: graphs.replay(None)).uncounted] == [1]
    assert calls == ["torch"]


def test_making_a_result_is_no_part_of_a_step(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("flopsx.capture.steps.clock.time.perf_counter", lambda: now[0])
    monkeypatch.setattr("platform.python_version", lambda: now.append(now.pop() + 100) or "3")
    with flopsx.profile() as profiler:
        for _ in range(3):
            now[0] += 1
            profiler.step()
            profiler.result()
    assert profiler.result().wall_seconds == 3


def test_names_stay_text_in_warnings_and_errors():
    model = nn.ModuleDict({"used": linear(), "\x1b[2J\nx": linear()})
    with pytest.raises(RuntimeError, match=r"\\x1b\[2J\\nx.weight"):
        observe(lambda: model["used"](batch()).sum().backward(), model, unused_parameters="raise")
    name = "caf\udce9\0"
    profile = observe(flopsx.region(name, macs=5)(lambda: None))
    assert [(op.name, op.macs) for op in profile.ops] == [(f"region::{name}", 5)]


@pytest.mark.parametrize("schema", ["(Tensor[] x) -> Tensor[]", "(int n, Tensor[] x) -> Tensor[]"])
@pytest.mark.parametrize("name", ["wait_tensor_odd", "all_reduce_odd"])
def test_a_collective_with_another_schema_runs_as_it_would(name, schema):
    name += str(len(schema))
    with torch.library._scoped_library("_c10d_functional", "FRAGMENT") as library:
        library.define(name + schema)
        library.impl(name, lambda *given: [given[-1][0] * 2], "CompositeExplicitAutograd")
        with flopsx.profile():
            arguments = [3] * schema.startswith("(int") + [[torch.ones(2)]]
            assert getattr(torch.ops._c10d_functional, name)(*arguments)[0].tolist() == [2, 2]
