"""A plan's peak against the same job on the CPU, as torch.profiler sees its allocator."""

import contextlib
import json

import pytest
import torch
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import flopsx
from flopsx.planning.planner import plan
from flopsx.planning.request import Request
from tests.memory.allocator import recorded_peak, storage_bytes, torch_profiler
from tests.planning.jobs import CONFIGS, planned

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")

BATCH, SEQ = 4, 128
SIZE = f"--batch {BATCH} --seq {SEQ}"


def built(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0])._from_config(config, dtype=config.dtype)


def inputs_for(model, labelled=True):
    if model.main_input_name == "pixel_values":
        side = model.config.image_size
        return {"pixel_values": torch.randn(BATCH, 3, side, side)}
    tokens = torch.randint(1, model.config.vocab_size, (BATCH, SEQ))
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if model.can_generate():
        inputs |= {"use_cache": False} | ({"labels": tokens} if labelled else {})
    return inputs


def peak_of(step, held):
    with torch_profiler() as profiler:
        step()
    return storage_bytes(held) + recorded_peak(profiler)


def training_peak(model, kind=torch.optim.AdamW, autocast=False):
    model.train()
    inputs = inputs_for(model)
    optimizer = kind([each for each in model.parameters() if each.requires_grad], fused=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            first = model(**inputs)[0]  # the loss, or else the logits
        first.backward(torch.ones_like(first))
        optimizer.step()
        optimizer.zero_grad()

    step()
    state = [each for values in optimizer.state.values() for each in values.values()]
    given = filter(torch.is_tensor, inputs.values())
    return peak_of(step, [*model.parameters(), *model.buffers(), *state, *given])


def within(percent, real):
    return pytest.approx(real, rel=percent / 100)


def for_this_cpu(folder, config):
    """As with `--peaks measure`: some attention that a GPU fuses, a CPU does not."""
    (folder / "config.json").write_text(json.dumps(config))
    request = Request(str(folder), BATCH, SEQ, train=True, optimizer="adamw", on_cpu=True)
    return plan(request, None, lambda doing: contextlib.nullcontext())


@pytest.mark.parametrize("name", CONFIGS)
def test_training_is_within_3_percent(name, tmp_path):
    memory = for_this_cpu(tmp_path, CONFIGS[name]).memory
    assert memory.peak_bytes == within(3, training_peak(built(tmp_path)))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_checkpointing_with_sgd_is_within_3_percent(name, tmp_path):
    options = f"{SIZE} --train --optimizer sgd --checkpoint"
    memory = planned(tmp_path, CONFIGS[name], options).memory
    model = built(tmp_path)
    model.gradient_checkpointing_enable()
    assert memory.peak_bytes == within(3, training_peak(model, torch.optim.SGD))


@pytest.mark.parametrize("checkpoint", ["", "--checkpoint"])
def test_mixed_precision_is_within_3_percent_of_autocast(checkpoint, tmp_path):
    options = f"{SIZE} --train --optimizer adamw --dtype mixed {checkpoint}"
    profile = planned(tmp_path, CONFIGS["llama"], options)
    model = built(tmp_path)
    if checkpoint:
        model.gradient_checkpointing_enable()
    assert {op.dtype for op in profile.ops if op.macs} == {"bfloat16"}
    assert profile.memory.peak_bytes == within(3, training_peak(model, autocast=True))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_is_within_3_percent_of_peft(name, tmp_path):
    peft = pytest.importorskip("peft")
    profile = planned(tmp_path, CONFIGS[name], f"{SIZE} --train --optimizer adamw --lora 8")
    model = peft.get_peft_model(built(tmp_path), peft.LoraConfig(r=8, target_modules="all-linear"))
    assert profile.total.trainable_params == model.get_nb_trainable_parameters()[0]
    assert profile.memory.peak_bytes == within(3, training_peak(model))


def test_dropout_is_planned_as_the_device_runs_it(tmp_path):
    config = CONFIGS["gpt2"] | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.1)
    options = f"{SIZE} --train --optimizer adamw"
    without = planned(tmp_path, CONFIGS["gpt2"], options).total.memory.activation_bytes
    on_gpu = planned(tmp_path, config, options).total.memory.activation_bytes
    assert on_gpu - without == (1 + 2 * 3) * BATCH * SEQ * 128  # a byte an element

    on_cpu = for_this_cpu(tmp_path, config)
    assert on_cpu.memory.peak_bytes == within(3, training_peak(built(tmp_path)))


@pytest.mark.parametrize(("seq", "new"), [(128, 4), (4, 60)])
def test_generation_is_within_3_percent(seq, new, tmp_path):
    profile = planned(tmp_path, CONFIGS["llama"], f"--batch 8 --seq {seq} --new-tokens {new}")
    model, prompt = built(tmp_path).eval(), torch.randint(3, 1024, (8, seq))

    def generate():
        model.generate(prompt, max_new_tokens=new, min_new_tokens=new, do_sample=False)

    assert profile.memory.peak_bytes == within(3, peak_of(generate, model.parameters()))


@pytest.fixture
def mesh(monkeypatch):
    """This process as one rank of four."""
    # The ranks stand for GPUs. On a CPU without bfloat16, oneDNN would keep a float32 product.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (4,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("job", ["", "--shard fsdp", "--shard fsdp --dtype mixed --checkpoint"])
def test_ddp_and_fsdp_are_within_half_a_percent_of_one_rank_of_four(job, tmp_path, request):
    config = CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 768}
    options = f"--batch {BATCH} --seq 32 --train --optimizer adamw --gpus 4 {job}"
    expected = planned(tmp_path, config, options)

    mesh, model = request.getfixturevalue("mesh"), built(tmp_path).train()
    policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] * ("mixed" in job))
    if "--checkpoint" in job:
        model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model) if "fsdp" in job else ():
        fully_shard(part, mesh=mesh, mp_policy=policy)
    tokens = torch.zeros(BATCH, 32, dtype=torch.long)
    with flopsx.profile(model, memory=True, skip=2) as profiler:
        if "fsdp" not in job:
            model = torch.nn.parallel.DistributedDataParallel(model)
            model.register_comm_hook(None, noop_hook)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    real = profiler.result()
    sent = sum(row.bytes for row in real.collectives)
    if "fsdp" not in job:  # the hook sends nothing
        sent = 4 * sum(each.numel() for each in model.parameters())
    assert expected.memory.peak_bytes == within(0.5, real.memory.peak_bytes)
    assert sum(row.bytes for row in expected.collectives) == sent
