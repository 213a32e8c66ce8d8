"""A loop with Accelerate's accumulation and clipping, as `flopsx run` sees it."""

import pytest
import torch

from tests.cli.test_steps import found
from tests.helpers import macs
from tests.stacks.models import HEAD, WIDTH, assert_only_trains, block, llama, work

pytestmark = pytest.mark.stacks


def train(clips):
    """Four steps, each of three batches of two sequences."""
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)  # a trainer may have left its own
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), llama()
    data = torch.utils.data.DataLoader(torch.full((24, 6), 2), batch_size=2)
    model, optimizer, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), data)
    for ids in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            if clips and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def test_accumulated_batches_are_one_step():
    profile = found(lambda: train(clips=True), skip=1)
    assert work(profile) == (3, 18, 18 * 6)
    forward = 18 * (block(6) + 6 * HEAD)
    assert macs(profile.total) == (forward, 2 * forward, 18 * 6 * 6 * WIDTH)
    assert_only_trains(profile)


def test_clipping_is_in_the_optimizers_phase():
    clipped, plain = (found(lambda on=on: train(on), skip=1).total for on in (True, False))
    assert clipped.forward.flops == plain.forward.flops
    # The norm and the scaling each take at least one operation for each parameter.
    assert clipped.optimizer.flops - plain.optimizer.flops >= 3 * 2 * plain.params
