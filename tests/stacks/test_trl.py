"""TRL's trainers. By default they checkpoint each block, and compute the head in tiles."""

import pytest

from tests.cli.test_steps import found
from tests.helpers import assert_consistent, macs
from tests.stacks.models import (
    HEAD,
    INNER,
    TRAINING,
    WIDTH,
    assert_only_trains,
    block,
    dataset,
    llama,
    text,
    tokenizer,
    work,
)

pytestmark = [pytest.mark.stacks, pytest.mark.parametrize("how", ["callback", "found"])]


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def profile_of(trainer, how):
    from flopsx.integrations.transformers import FlopsxCallback

    if how == "found":
        return found(trainer.train, skip=1)
    trainer.add_callback(callback := FlopsxCallback())
    trainer.train()
    assert_consistent(callback.profile)
    return callback.profile


def trained(length):
    """The forward, backward and recomputed MACs of one sequence, whose last token has no label."""
    head = (length - 1) * HEAD
    # Checkpointing stops before the block's last product, and attention forms its scores again.
    again = block(length) - length * INNER * WIDTH + length * length * WIDTH
    return block(length) + head, 2 * block(length) + 3 * head, again


@pytest.mark.parametrize("batches", [1, 2])
def test_sft(trl, tmp_path, how, batches):
    arguments = trl.SFTConfig(tmp_path, gradient_accumulation_steps=batches, **TRAINING)
    data = dataset({"text": text(5)})  # and the end token
    trainer = trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=tokenizer())
    profile, count = profile_of(trainer, how), 12 * batches
    assert work(profile) == (3, count, count * 6)
    assert macs(profile.total) == tuple(count * each for each in trained(6))
    assert_only_trains(profile)


@pytest.mark.parametrize("length", [24, 32])
def test_sft_on_packed_rows(trl, tmp_path, how, length):
    options = {"padding_free": True, "max_length": None, "pad_to_multiple_of": length}
    arguments = trl.SFTConfig(tmp_path, **options, **TRAINING)
    data = dataset({"text": text(5)})
    trainer = trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=tokenizer())
    profile = profile_of(trainer, how)
    assert work(profile) == (3, 12, 3 * length)
    assert macs(profile.total) == tuple(3 * each for each in trained(length))


def test_dpo(trl, tmp_path, how):
    data = dataset({"prompt": text(3), "chosen": text(4), "rejected": text(2)})
    trainer = trl.DPOTrainer(
        llama(),
        llama(),
        trl.DPOConfig(tmp_path, **TRAINING),
        train_dataset=data,
        processing_class=tokenizer(),
    )
    profile = profile_of(trainer, how)
    assert (work(profile), profile.padding) == ((3, 24, 24 * 8), 2 / 16)
    forward, backward, again = trained(8)
    assert macs(profile.total) == (24 * 2 * forward, 24 * backward, 24 * again)
    assert_only_trains(profile)


@pytest.mark.parametrize("reuses", [1, 2])
def test_grpo(trl, tmp_path, how, reuses):
    arguments = trl.GRPOConfig(
        tmp_path,
        num_generations=2,
        num_iterations=reuses,
        max_completion_length=4,
        generation_kwargs={"min_new_tokens": 4, "suppress_tokens": [0]},
        **TRAINING,
    )
    trainer = trl.GRPOTrainer(
        llama(),
        lambda completions, **_: [float(index) for index in range(len(completions))],
        arguments,
        train_dataset=dataset({"prompt": text(3)}),
        processing_class=tokenizer(),
    )
    profile = profile_of(trainer, how)
    assert work(profile) == (3, 12, 12 * 7)
    rollouts = 3 if reuses == 1 else 1
    prefill, decode = block(3) + HEAD, sum(block(1, keys) + HEAD for keys in (4, 5, 6))
    stages = [profile[name].forward.macs for name in ("prefill", "decode")]
    assert stages == [4 * rollouts * prefill, 4 * rollouts * decode]
    generation = profile.generation
    assert (generation.first_token.count, generation.between_tokens.count) == (
        rollouts,
        3 * rollouts,
    )
    forward, backward, again = trained(7)
    passes = 12 + 4 * (reuses > 1)  # a rollout that is reused is first scored without gradients
    assert macs(profile.total) == (sum(stages) + passes * forward, 12 * backward, 12 * again)
    assert_only_trains(profile)
