import random
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import flopsx
from tests.helpers import Calls, assert_consistent, batch, linear, macs, observe, run_python


@pytest.mark.soak
def test_starting_stopping_and_reading_while_threads_come_and_go(at_length):
    def forward(self, x):
        with flopsx.region("inner"):
            return checkpoint(self.block, nn.ReLU()(x), use_reentrant=False)

    model = Calls(forward, block=nn.Sequential(linear(), nn.Tanh()))
    done, errors = threading.Event(), []
    x = torch.ones(4, 8)
    (expected,) = torch.autograd.grad(model(x).sum(), model.block[0].weight)

    def train():
        try:
            for _ in range(5):
                (gradient,) = torch.autograd.grad(model(x).sum(), model.block[0].weight)
                assert torch.equal(gradient, expected)
        except BaseException as error:
            errors.append(error)

    def keep_starting_threads():
        while not done.is_set():
            thread = threading.Thread(target=train)
            thread.start()
            thread.join()

    observe(train)
    starters = [threading.Thread(target=keep_starting_threads) for _ in range(3)]
    for starter in starters:
        starter.start()
    rng = random.Random(0)
    try:
        for _ in range(5000 if at_length else 200):
            options = {"detail": rng.choice(["op", "module"]), "every": rng.choice([1, 2])}
            with flopsx.profile(rng.choice([model, None]), **options) as profiler:
                for _ in range(steps := rng.randrange(3)):
                    model(x)
                    profiler.step()
                assert_consistent(profiler.result())
            # The other threads add whole products to those of the steps that were observed.
            profile, observed = profiler.result(), len(range(0, steps, options["every"]))
            assert sum(node.calls for node in profile.modules if node.type == "Linear") >= observed
            if options["detail"] == "op":
                assert profile.total.all_phases.macs % 512 == 0
                assert profile.total.forward.macs >= 512 * observed
    finally:
        done.set()
        for starter in starters:
            starter.join()
    assert errors == []


def test_many_short_lived_threads_lose_no_count():
    model = nn.Sequential(linear())

    def run():
        for _ in range(600):
            thread = threading.Thread(target=lambda: model(batch()).sum().backward())
            thread.start()
            thread.join()

    profile = observe(run, model)
    assert (macs(profile["0"]), profile.notes) == ((600 * 512, 600 * 512, 0), ())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_are_not_counted(method):
    model, data = linear(), torch.ones(16, 8)
    loader = DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context=method)
    profile = observe(lambda: [model(x) for x in loader], model)
    assert profile.total.forward.macs == 4 * 512
    assert "aten::stack" not in {op.name for op in profile.ops}


def test_a_generator_and_a_graph_outlive_their_profile():
    model = linear()

    def losses():
        with flopsx.region("open"):
            yield checkpoint(model, batch(), use_reentrant=False).sum()

    generator = losses()
    with flopsx.profile(model) as profiler:
        loss = next(generator)
    first = profiler.result()
    del profiler
    second = observe(lambda: (generator.close(), loss.backward()), model)
    assert (first["open"].forward.macs, second.total.backward.macs) == (512, 512)


def test_exit_while_daemon_threads_run_modules():
    run = run_python("""
        import threading, time, torch, flopsx
        model = torch.nn.Sequential(torch.nn.Identity())
        def work():
            while True:
                with flopsx.region("work"):
                    model(None)
        flopsx.profile(model).start()
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """)
    assert run.stderr == ""
