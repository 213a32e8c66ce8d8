"""What `flopsx run` makes of a program: the parts of its run, and the work of its steps."""

import gc
import pickle
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.cli.test_steps import found
from tests.helpers import Calls, batch, linear


def test_the_parts_add_up_to_the_run(elapse, tmp_path):
    class Slow:
        def __reduce__(self):
            return elapse(30) or (int, ())

    def program():
        elapse(1000)
        model = Calls(lambda self, x: elapse(2) or self.inner(x), inner=linear())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        loader = DataLoader(range(3), collate_fn=lambda _: elapse(0.5) or batch())
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        for _ in range(2):
            for x in loader:
                model.train()(x).sum().backward()
                optimizer.step()
            with torch.no_grad():
                model.eval()(batch())
                next(iter(loader))
            torch.save(Slow(), tmp_path / "checkpoint")
            model.train()
        ahead = threading.Thread(target=lambda: [*loader, torch.save(Slow(), tmp_path / "other")])
        ahead.start()
        ahead.join()

    profile = found(program, skip=1, every=2)
    assert profile.run == (6 * 2, 6 * 0.5, 2 * 2.5, 2 * 30, 0, 1000 + 31.5, 0, 0)
    assert (profile.step_times.count, profile.step_times.max, profile.samples) == (5, 2.5, 12)
    assert "loading" in [each.kind for each in profile.analysis.findings]


def test_the_last_request_of_a_server_is_timed_though_it_is_not_observed(elapse):
    def program():
        model = Calls(lambda self, n: elapse(n) or self.inner(batch()), inner=linear())
        for seconds in (1, 1, 1, 7):
            model(seconds)

    profile = found(program, every=2)
    assert (profile.steps, profile.step_times.count, profile.step_times.max) == (2, 4, 7)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 2)

    def forward(self, input_ids, attention_mask=None):
        return self.embedding(input_ids)


IDS = torch.ones(3, 10, dtype=torch.long)
MASK = torch.arange(10) < torch.tensor([[10], [7], [4]])


def backward(*outputs):
    sum(each.sum() for each in outputs).backward()


@pytest.mark.parametrize(
    ("make", "step", "wanted"),
    [
        (linear, lambda m: backward(m(batch())), (4, None, None)),
        (linear, lambda m: [backward(m(batch())) for _ in range(3)], (12, None, None)),
        (linear, lambda m: backward(m(batch()), torch.no_grad()(m)(batch())), (4, None, None)),
        (Language, lambda m: backward(m(IDS)), (3, 30, None)),
        (Language, lambda m: backward(m(input_ids=IDS, attention_mask=MASK)), (3, 30, 0.3)),
        # Two views of one batch, a single sample, a picture, and a sequence that comes first.
        (linear, lambda m: backward(m(batch()), m(batch())), (None, None, None)),
        (linear, lambda m: backward(m(torch.ones(8))), (None, None, None)),
        (lambda: nn.Conv2d(3, 1, 1), lambda m: backward(m(torch.ones(3, 2, 2))), (None,) * 3),
        (lambda: nn.GRU(8, 2), lambda m: backward(m(torch.ones(5, 4, 8))[0]), (None,) * 3),
    ],
)
@pytest.mark.parametrize("optimizers", [1, 2])
def test_work_comes_from_inputs_where_that_is_unambiguous(make, step, wanted, optimizers):
    def program():
        model = make()
        made = [torch.optim.SGD(model.parameters(), lr=0) for _ in range(optimizers)]
        for _ in range(3):
            made[0].zero_grad()
            step(model)
            made[0].step()  # a second one is idle, and the first boundary is then found late

    profile = found(program, skip=1)
    samples, tokens, padding = wanted
    assert (profile.samples, profile.tokens) == (samples and 2 * samples, tokens and 2 * tokens)
    assert (profile.step_times.samples_per_second is None) == (samples is None)
    assert profile.padding == (padding and pytest.approx(padding))


def test_nothing_stays_wrapped():
    def state():
        wrapped = (DataLoader.__iter__, torch.serialization._save)
        return wrapped, list(gc.callbacks), set(vars(nn.Module)), list(sys.meta_path)

    before = state()
    found(lambda: linear()(batch()))
    assert state() == before
