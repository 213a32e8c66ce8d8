"""The steps that are timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.harness.decoder import Decoder


class Workload(NamedTuple):
    model: nn.Module
    step: Callable[[], object]
    steps_per_block: int


def _language_model(
    model: nn.Module, length: int, train: bool, device: str, steps: int, compiled: bool = False
) -> Workload:
    model.to(device).train(train)
    if compiled:
        model.compile()
    tokens = torch.randint(512, (1, length), device=device)

    def step() -> None:
        with torch.set_grad_enabled(train):
            output = model(tokens, labels=tokens if train else None, use_cache=False)
        if train:
            output.loss.backward()
            model.zero_grad()

    return Workload(model, step, steps)


def _tiny_llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=16,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
    )
    return LlamaForCausalLM(config)


def tiny(device: str, train: bool, compiled: bool = False) -> Workload:
    """Dispatch dominates here, as it does in a decode loop on a GPU."""
    return _language_model(_tiny_llama(), 8, train, device, 5, compiled)


def tiny_distributed(device: str, is_sharded: bool) -> Workload:
    """Training with fused AdamW, as the one rank of a job under DDP or FSDP2."""
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model: Any = _tiny_llama().to(device)
    if is_sharded:
        mesh = init_device_mesh(device, (1,))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(512, (1, 8), device=device)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(model, step, 5)


def perceptron(device: str) -> Workload:
    """So little code that it all stays in the caches."""
    model = nn.Sequential(*(each for _ in range(50) for each in (nn.Linear(16, 16), nn.ReLU())))
    model, x = model.to(device), torch.ones(4, 16, device=device)
    return Workload(model, torch.no_grad()(lambda: [model(x) for _ in range(5)]), 5)


def gpt2(device: str, train: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    return _language_model(GPT2LMHeadModel(GPT2Config()), 16, train, device, steps=1)


def _decoder(device: str, layers: int, width: int) -> Decoder:
    """On a CPU it is shrunk, since it only runs there to check the benchmark itself."""
    if device == "cpu":
        return Decoder(2, 32, 2, 256)
    with torch.device(device):
        return Decoder(layers, width, width // 128, 32000).bfloat16()


def compute_bound_training(device: str) -> Workload:
    model = _decoder(device, layers=8, width=2048)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(256, (1, 8) if device == "cpu" else (8, 2048), device=device)

    def step() -> None:
        logits, _ = model(tokens)
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Workload(model, step, 2)


def launch_bound_decoding(device: str) -> Workload:
    model = _decoder(device, layers=16, width=512).eval()
    prompt = torch.randint(256, (1, 16), device=device)

    @torch.no_grad()
    def step() -> None:
        tokens, caches = prompt, None
        for _ in range(8):
            logits, caches = model(tokens, caches)
            tokens = logits[:, -1:].argmax(-1)

    return Workload(model, step, 2)


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    "tiny-infer": partial(tiny, train=False),
    "tiny-train": partial(tiny, train=True),
    "tiny-ddp": partial(tiny_distributed, is_sharded=False),
    "tiny-fsdp": partial(tiny_distributed, is_sharded=True),
    "tiny-infer-compiled": partial(tiny, train=False, compiled=True),
    "tiny-train-compiled": partial(tiny, train=True, compiled=True),
    "perceptron": perceptron,
    "gpt2-infer": partial(gpt2, train=False),
    "gpt2-train": partial(gpt2, train=True),
    "compute-bound": compute_bound_training,
    "launch-bound": launch_bound_decoding,
}
DISTRIBUTED = ("tiny-ddp", "tiny-fsdp")
