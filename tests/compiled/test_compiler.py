"""The compiler's own time, and that it does and makes the same with a profile as without."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.output_code import CompiledFxGraph

import flopsx
from flopsx.capture.compile.graph.isolation import isolated
from tests.compiled.common import PRODUCT, mlp, rows, trained
from tests.helpers import macs, observe, run_python


def test_compiling_is_no_part_of_a_step_and_recompiling_is_a_finding(monkeypatch):
    # Compiling takes an hour by this clock, and everything else next to nothing.
    real, hours = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 3600 * len(hours))

    def backend(graph, _):
        hours.append(1)
        return graph

    model = mlp()
    compiled = torch.compile(model, backend=backend, dynamic=False)
    with flopsx.profile(model) as profiler:
        for count in (4, 5, 6, 7):
            compiled(rows(count))
            profiler.step()
    profile = profiler.result()
    assert (len(hours), profile.wall_seconds < 3600) == (4, True)
    assert "Compiling took 144" in " ".join(profile.notes)
    finding = profile.analysis.findings[0]
    assert finding.kind == "recompile"
    assert "3 times" in finding.text
    assert "size mismatch at index 0. expected 6, actual 7" in finding.text


def test_one_recompile_is_how_sizes_become_dynamic_and_no_finding():
    model = mlp()
    compiled = torch.compile(model, backend="eager")
    profile = trained(model, lambda: sum(compiled(rows(count)).sum() for count in (4, 5, 6)))
    assert "recompile" not in [each.kind for each in profile.analysis.findings]


def test_results_random_numbers_and_code_are_as_without_a_profile():
    model = nn.Sequential(mlp(), nn.Dropout())
    compiled, x = torch.compile(model), rows()

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        (output := compiled(x)).sum().backward()
        return output, model[0][0].weight.grad, torch.get_rng_state()

    plain = step()
    with torch.compiler.set_stance("fail_on_recompile"):
        with flopsx.profile(model):
            observed = step()
        after = step()
    assert all(map(torch.equal, plain * 2, observed + after))
    for module in torch._inductor.codecache.PyCodeCache.modules:
        if function := getattr(module, "call", None):
            assert "__flopsx_mark__" not in function.__code__.co_names


PROGRAM = """
    import contextlib, hashlib, sys, torch
    from torch import nn
    from torch._dynamo.utils import counters
    torch._inductor.config.cpp.vec_isa_ok = False
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh())
    with {profile}:
        for count in (16, 8):
            torch.compile(model)(torch.randn(count, 32)).sum().backward()
    print(model[0].weight.grad.sum().item(), "flopsx" in sys.modules)
    print(sorted(each.key for each in torch._inductor.codecache.PyCodeCache.modules))
    print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_the_cache_is_the_same_and_loads_without_flopsx(tmp_path):
    def run(profile):
        program = PROGRAM.format(profile=profile)
        return run_python(program, env={"TORCHINDUCTOR_CACHE_DIR": str(cache)}).stdout.splitlines()

    def entries():
        return {each.name for keys in ("fxgraph/*/*", "aotautograd/*") for each in cache.glob(keys)}

    cache = tmp_path / "cache"
    observed, made = run("__import__('flopsx').profile(model)"), entries()
    assert not any(b"flopsx" in path.read_bytes() for path in cache.rglob("*.py"))
    loaded = run("contextlib.nullcontext()")
    cache.rename(tmp_path / "observed")
    plain = run("contextlib.nullcontext()")
    assert (len(made), made) == (6, entries())
    assert (observed[2], loaded[2], plain[2]) == ("0", "2", "0")
    assert observed[0].replace("True", "False") == loaded[0] == plain[0]
    assert observed[1] == plain[1]


@pytest.mark.parametrize("field", ["source_code", "inductor_post_grad_graph_str"])
def test_a_graph_that_cannot_be_read_is_timed_whole_with_a_note(monkeypatch, field):
    model = mlp()
    compiled = torch.compile(model)
    compiled(rows()).sum().backward()
    monkeypatch.setattr(CompiledFxGraph, field, property(lambda _: None), raising=False)
    profile = trained(model, lambda: compiled(rows()).sum())
    assert macs(profile[""].own) == (2 * PRODUCT, 4 * PRODUCT, 0)
    assert [op.name for op in profile.uncounted] == ["inductor::compiled_graph"]
    assert "timed as a whole" in " ".join(profile.notes)


def test_if_tracing_has_moved_kernels_are_still_counted(monkeypatch):
    model = mlp()
    compiled = torch.compile(model)
    compiled(rows()).sum().backward()
    monkeypatch.delattr("torch._functorch.aot_autograd.aot_module_simplified")
    profile = trained(model, lambda: compiled(rows()).sum())
    assert (profile[""].own.forward.flops, profile.uncounted) == (4 * PRODUCT + 512, ())
    assert "counted under its caller" in " ".join(profile.notes)


def test_another_backend_is_said_to_have_no_map():
    model = mlp()
    profile = trained(model, lambda: torch.compile(model, backend="aot_eager")(rows()).sum())
    assert macs(profile[""].own) == (2 * PRODUCT, 4 * PRODUCT, 0)
    assert "Sequential runs in compiled code, but no Inductor graph ran" in " ".join(profile.notes)


def test_mapping_a_graph_leaves_the_state_of_other_threads_alone(monkeypatch):
    model = mlp()
    compiled, x = torch.compile(model), rows()
    compiled(x)
    create_node, states, drawn, shown = torch.fx.Graph.create_node, [], [], []

    def state():
        return (
            (nn.Module.__call__, nn.Module.__getattr__, torch.cuda.set_rng_state),
            (torch.is_anomaly_enabled(), torch.fx._symbolic_trace.is_fx_symbolic_tracing()),
            torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
            (id(warnings.filters), warnings.showwarning),
            repr((counters, torch._dynamo.utils.compilation_time_metrics)),
        )

    def elsewhere():
        states.append(state())
        drawn.append(torch.rand(()).item())
        warnings.filterwarnings("ignore", f"filter {len(drawn)}")
        warnings.warn("from the program", stacklevel=1)

    def while_tracing(*args, **kwargs):
        warnings.warn("from the tracer", stacklevel=1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(elsewhere).result()
        return create_node(*args, **kwargs)

    monkeypatch.setattr(torch.fx.Graph, "create_node", while_tracing)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        before, filters = state(), len(warnings.filters)
        torch.manual_seed(0)
        profile = trained(model, lambda: compiled(x).sum())
        assert len(warnings.filters) == filters + len(drawn)
        elsewhere()
    generator = torch.Generator().manual_seed(0)
    assert drawn == [torch.rand((), generator=generator).item() for _ in drawn]
    assert len(drawn) > 10
    assert (states, shown) == ([before] * len(drawn), ["from the program"] * len(drawn))
    assert macs(profile["2"]) == (PRODUCT, 2 * PRODUCT, 0)


def test_every_function_that_mapping_replaces_is_there():
    torch.compile(mlp())(rows())
    with isolated(lambda read, *args: read(*args)) as patches:
        assert patches.missing == set()


@pytest.mark.slow
def test_compiled_autograd_is_backward_work():
    model = mlp()
    with torch._dynamo.config.patch(compiled_autograd=True):
        step = torch.compile(lambda x: model(x).sum().backward())
        profile = observe(lambda: step(rows()), model)
    assert macs(profile.total) == (2 * PRODUCT, 4 * PRODUCT, 0)
    assert [node.name for node in profile.modules] == ["", "0", "1", "2"]
    assert profile["2"].forward.macs == PRODUCT
    assert "Compiled autograd makes one graph" in " ".join(profile.notes)


@pytest.mark.slow
@pytest.mark.parametrize("is_package", [True, False])
def test_a_model_from_aot_inductor_is_timed_as_an_uncounted_op(tmp_path, is_package):
    model, x = mlp().eval(), rows(grad=False)
    if is_package:
        program, path = torch.export.export(model, (x,)), str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        run = torch._inductor.aoti_load_package(path)
    else:
        run = torch._export.aot_load(torch._export.aot_compile(model, (x,)), "cpu")
    profile = observe(lambda: [torch.testing.assert_close(run(x), run(x))])
    (op,) = (op for op in profile.uncounted if op.name == "inductor::aot_model")
    assert (op.calls, op.host_seconds > 0, profile.analysis.is_lower_bound) == (2, True, True)
