"""The peak is the allocator's own, for real architectures."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.memory.allocator import checked, follow, recorded_peak, storage_bytes, torch_profiler

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}


def architecture(name):
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(512, (4, 64))
    text = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    images = {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(2, (8,))}
    if name == "llama":
        config = transformers.LlamaConfig(intermediate_size=128, vocab_size=512, **SIZES)
        return transformers.LlamaForCausalLM(config), text
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=512, **SIZES)), text
    if name == "vit":
        config = transformers.ViTConfig(intermediate_size=128, image_size=32, patch_size=4, **SIZES)
        return transformers.ViTForImageClassification(config), images
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return transformers.ResNetForImageClassification(config), images


def checkpoint_blocks(model):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
        return
    for stage in model.resnet.encoder.stages:
        stage.forward = lambda x, run=stage.forward: checkpoint(run, x, use_reentrant=False)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "vit", "resnet"])
def test_the_peak_is_the_allocators(device, name, checkpointed):
    model, inputs = architecture(name)
    model.to(device).train()
    inputs = {
        key: each.to(device) if torch.is_tensor(each) else each for key, each in inputs.items()
    }
    if checkpointed:
        checkpoint_blocks(model)

    def train():
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    weights = storage_bytes(model.parameters())
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        profile = follow(train, model)
        expected = torch.cuda.max_memory_allocated()
        assert profile.memory.reserved_bytes == torch.cuda.max_memory_reserved()
    else:
        profile = follow(train, model)
        with torch_profiler() as theirs:
            train()
        earlier = [*model.buffers(), *filter(torch.is_tensor, inputs.values())]
        expected = recorded_peak(theirs) + weights + storage_bytes(earlier)
    assert profile.memory.peak_bytes == pytest.approx(expected, rel=0.001)
    held = profile[""].memory
    assert profile.memory.by_kind["parameters"] == weights
    unit = 512 if device == "cuda" else 1  # the allocator rounds up to it
    rounded = sum(-(-each.nbytes // unit) * unit for each in model.parameters())
    assert held.gradient_bytes == rounded
    assert held.optimizer_bytes == pytest.approx(2 * rounded, rel=0.01)


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit", "resnet"])
def test_checkpointing_saves_nearly_what_is_promised_and_no_more(name):
    def trained(checkpointed):
        model, inputs = architecture(name)
        optimizer = torch.optim.AdamW(model.parameters())
        if checkpointed:
            checkpoint_blocks(model)

        def step():
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return follow(step, model, steps=2)

    plain, checkpointed = trained(False), trained(True)
    (advice,) = (each for each in plain.analysis.findings if each.kind == "checkpoint")
    saved = 1 - checkpointed.memory.peak_bytes / plain.memory.peak_bytes
    assert saved <= advice.share <= saved + 0.1  # backward's temporaries are not foreseen
    assert not {"checkpoint", "logits"} & {each.kind for each in checkpointed.analysis.findings}


@pytest.mark.parametrize("order", ["ours first", "theirs first"])
def test_torch_profiler_loses_nothing(device, order):
    model, x = nn.Linear(256, 256, bias=False).to(device), torch.ones(128, 256, device=device)
    model(x)
    ours, theirs = flopsx.profile(model, memory=True), torch_profiler()
    pair = (ours, theirs) if order == "ours first" else (theirs, ours)
    for each in pair:
        each.start()
    model(x).sum().backward()
    for each in pair:
        each.stop()
    assert checked(ours.result())[""].memory.gradient_bytes == 256 * 256 * 4
    assert recorded_peak(theirs) >= (256 + 128) * 256 * 4


def test_running_out_of_memory(device):
    model = nn.Sequential(nn.Identity(), nn.Upsample(scale_factor=2**45))
    with pytest.raises(RuntimeError, match="allocate"), flopsx.profile(model, memory=True) as ours:
        model(torch.ones(1, 1, 4, device=device))
    failure = ours.result().memory.out_of_memory
    assert (failure.module, failure.requested_bytes) == ("1", 2**49)
