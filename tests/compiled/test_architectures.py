"""Real architectures, against their eager profiles."""

import pytest
import torch

from tests.compiled import models
from tests.compiled.common import assert_like_eager, trained
from tests.helpers import observe

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    "make",
    [
        models.llama,
        pytest.param(models.vision_transformer, marks=pytest.mark.slow),
        pytest.param(models.resnet, marks=pytest.mark.slow),
    ],
)
def test_training_has_eagers_macs_in_every_module(make):
    model, loss = make()
    # In so small a transformer, copies to channels-last would move more bytes than fusion saves.
    options = {"layout_optimization": make is not models.vision_transformer}
    compiled = torch.compile(model, fullgraph=True, options=options)
    eager, profile = trained(model, lambda: loss(model)), trained(model, lambda: loss(compiled))
    assert_like_eager(profile, eager)
    assert eager.total.backward.macs > eager.total.forward.macs > 0
    assert profile[""].own.all_phases.bytes < profile[""].all_phases.bytes / 10
    assert profile[""].forward.bytes < eager[""].forward.bytes


@pytest.mark.slow
@pytest.mark.parametrize("make", [models.llama, models.vision_transformer, models.resnet])
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_inference_has_eagers_macs_in_every_module(make, dynamic):
    model, loss = make()
    compiled = torch.compile(model.eval(), dynamic=dynamic)
    assert_like_eager(observe(lambda: loss(compiled), model), observe(lambda: loss(model), model))
