"""LoRA on a mixture of experts."""

import pytest

from tests.helpers import macs
from tests.stacks.models import (
    HEAD,
    MLP,
    PROJECTIONS,
    SIZES,
    TRAINING,
    WIDTH,
    assert_only_trains,
    work,
)

pytestmark = pytest.mark.stacks


def test_lora_on_attention_beside_frozen_experts(tmp_path):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    from flopsx.integrations.transformers import FlopsxCallback

    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    base = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **experts))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    data = [{"input_ids": [2, 3, 4, 5, 6, 7], "labels": [2, 3, 4, 5, 6, 7]}] * 16
    arguments, callback = transformers.TrainingArguments(tmp_path, **TRAINING), FlopsxCallback()
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()

    profile = callback.profile
    assert work(profile) == (3, 12, 72)
    factor, attention = 2 * WIDTH, 2 * WIDTH * 6
    after_attention = WIDTH * 4 + 2 * MLP + HEAD  # the router, two experts and the head
    forward = PROJECTIONS + 4 * factor + attention + after_attention
    # Frozen layers pass gradients on, and nothing before the first factors needs one.
    backward = 2 * 3 * factor + 2 * attention + WIDTH * WIDTH + after_attention
    assert macs(profile.total) == (72 * forward, 72 * backward, 72 * attention // 2)
    assert profile.total.trainable_params == 4 * factor
    assert_only_trains(profile)
