"""A server's waits, and its steps of different sizes."""

import time

import pytest
import torch

import flopsx
from tests.cli.test_steps import found
from tests.helpers import Calls, batch, linear


def test_a_wait_for_a_request_is_idle_time_and_no_slow_step():
    waits = []

    def program():
        model = Calls(lambda self, x: time.sleep(0.01) or self.inner(x), inner=linear())
        with torch.inference_mode():
            for request in range(12):
                model(batch())
                began = time.perf_counter()
                time.sleep(0.6 * (request == 5))
                waits.append(time.perf_counter() - began)

    profile = found(program)
    assert profile.run.idle == pytest.approx(sum(waits), abs=0.1)
    assert (profile.steps, profile.run.training) == (12, 0)
    assert 0.12 <= profile.run.inference < 0.6
    assert profile.step_times.max < 0.3
    assert "training" not in profile.report()


def test_a_wait_between_training_steps_stays_in_the_step():
    def program():
        model = linear()
        for step in range(4):
            model(batch()).sum().backward()
            time.sleep(0.2 * (step == 2))

    profile = found(program)
    assert (profile.run.idle, profile.run.inference) == (0, 0)
    assert profile.step_times.max >= 0.2


@pytest.mark.parametrize(("late", "stalls"), [(None, 0), (20, 1), (15, 1)], ids=str)
def test_prefill_and_decode_steps_are_each_compared_with_their_own_kind(elapse, late, stalls):
    with flopsx.profile() as profiler:
        for step in range(48):
            tokens = 512 if step % 12 == 3 else 1
            elapse((0.5 if tokens > 1 else 0.02) * (15 if step == late else 1))
            profiler.step(tokens=tokens)
    profile = profiler.result()
    found = [each.text for each in profile.analysis.findings if each.kind == "stall"]
    assert len(found) == stalls
    assert all(f"Step {late} took 15.0 times as long" in each for each in found)
    assert [(each.steps, each.tokens) for each in profile.step_times.sizes] == [(44, 1), (4, 512)]
