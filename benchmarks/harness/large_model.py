"""Time and memory to count a training step of Llama 3 70B on the meta device."""

import resource
import time

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import flopsx


def llama_3_70b() -> nn.Module:
    config = LlamaConfig(
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def training_step(model: nn.Module, tokens: int) -> flopsx.Profile:
    ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
    return flopsx.measure(model, ids, {"labels": ids}, backward=True, warmup=0)


if __name__ == "__main__":
    started = time.perf_counter()
    model = llama_3_70b()
    built = time.perf_counter()
    print(training_step(model, tokens=8192))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nbuilt in {built - started:.1f} s, counted in {time.perf_counter() - built:.1f} s")
    print(f"peak memory of the process: {peak:.2f} GB")
