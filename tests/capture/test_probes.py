"""A feature of capture is a probe, which needs no change to the session."""

import gc
import inspect
import sys

import pytest
import torch
from torch import nn

import flopsx
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Patch, followed_by
from flopsx.capture.probes import PROBES
from flopsx.capture.steps.sources.garbage import GcProbe
from flopsx.result.caveat import Kind

_CLEARED = Kind("cleared", "zero_grad() was called {count} times.")


class Clearing(Probe):
    """The probe that docs/contributing.md shows, with a field that a CPU profile leaves free."""

    def __init__(self, context):
        patch = Patch(nn.Module.__module__, "Module", "zero_grad", followed_by(self._count))
        super().__init__(context, [patch])
        self._calls = 0

    def _count(self, *args, **kwargs):
        self._calls += self.context.is_observing

    def snapshot(self, cursor, waits):
        return {"cleared": self._calls}

    def contribute(self, draft):
        draft.fields["padding"] = draft.totals["cleared"]
        draft.add_counted((_CLEARED, draft.totals["cleared"]))


@pytest.fixture
def add_probe():
    before = list(PROBES)
    yield PROBES.append
    PROBES[:] = before


def test_a_new_probe_adds_its_figure_to_the_profile_and_to_each_window(add_probe):
    add_probe(Clearing)
    model, zero_grad, windows = nn.Linear(2, 2), nn.Module.zero_grad, []
    with flopsx.profile(model, skip=1) as profiler:
        for calls in (7, 2, 3):
            model(torch.ones(2))
            for _ in range(calls):
                model.zero_grad()
            profiler.step()
            windows.append(profiler.window())
    assert [window.padding for window in windows] == [0, 2, 3]
    assert profiler.result().padding == 5
    assert profiler.result().notes == ("zero_grad() was called 5 times.",)
    assert nn.Module.zero_grad is zero_grad


def test_a_probe_gets_the_events_in_order(add_probe):
    events = []

    def noting(name):
        return lambda self, *args: events.append((name, *args[:2]) if name == "on_step" else name)

    names = ("start", "on_site", "on_observing", "on_step", "before_stop", "stop", "contribute")
    add_probe(type("Listener", (Probe,), {name: noting(name) for name in names}))
    with flopsx.profile(nn.Linear(2, 2), skip=1) as profiler:
        profiler.step()
        profiler.step()
    profiler.result()
    assert events == [
        *("on_site", "start", "on_observing"),
        *(("on_step", 0, False), "on_observing", ("on_step", 1, True)),
        *("before_stop", "stop", "on_site", "contribute"),
    ]


def test_a_probe_that_is_not_wanted_is_never_made(add_probe):
    class Unwanted(GcProbe):
        is_wanted = staticmethod(lambda options: options.memory)

    add_probe(Unwanted)
    before = len(gc.callbacks)
    for memory, added in ((False, 1), (True, 2)):
        with flopsx.profile(memory=memory):
            assert len(gc.callbacks) == before + added


def test_a_module_that_is_imported_during_the_profile_is_patched(add_probe, tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("def work(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late_library", raising=False)

    class Late(Probe):
        def __init__(self, context):
            names = ("work", "renamed")
            patches = [Patch("late_library", "", name, lambda work: work() + 1) for name in names]
            super().__init__(context, patches)

    add_probe(Late)
    with flopsx.profile():
        pass  # its import hook outlives it, and must not patch twice
    with flopsx.profile() as profiler:
        import late_library

        assert late_library.work() == 2
    assert late_library.work() == 1
    assert [(each.kind, each.subject) for each in profiler.result().caveats] == [
        ("moved interface", "late_library.renamed")
    ]


def test_the_options_show_in_the_signatures_and_others_are_refused():
    assert inspect.signature(flopsx.profile).parameters["log_every"].default == 50
    assert inspect.signature(flopsx.measure).parameters["timing"].default == "auto"
    with pytest.raises(TypeError, match=r"measure\(\) got an unexpected keyword argument 'every'"):
        flopsx.measure(nn.Linear(2, 2), torch.ones(2), every=2)
