"""Profiles training steps of the pretrained GPT-2. The first run downloads it (550 MB)."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flopsx

NAME = "openai-community/gpt2"
TEXT = "A profiler should tell you where the time goes without changing where it goes. " * 3

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
model = AutoModelForCausalLM.from_pretrained(NAME).to(device).train()
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

with flopsx.profile(model, skip=1, lines=True) as profiler:  # the first step warms up
    for _ in range(4):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()

print(profiler.result())
