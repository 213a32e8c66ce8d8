"""A small decoder's profile, and ways to find the parts of its page."""

from dataclasses import replace

import torch
from torch import nn

import flopsx
from tests.helpers import Calls, linear
from tests.result.samples import retimed


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Calls(lambda self, x: self.q_proj(x).softmax(-1), q_proj=linear(32, 32))
        self.mlp = nn.Sequential(linear(32, 64), nn.GELU(), linear(64, 32))
        self.post_attention_layernorm = nn.LayerNorm(32)

    def forward(self, x):
        return x + self.mlp(self.post_attention_layernorm(self.self_attn(x)))


class Decoder(nn.Module):
    """Its head shares the 3,200 weights of its embedding."""

    def __init__(self):
        super().__init__()
        self.model = Calls(
            lambda self, x: self.layers(self.embed(x)),
            embed=nn.Embedding(100, 32),
            layers=nn.Sequential(*(Block() for _ in range(12))),
        )
        self.lm_head = linear(32, 100)
        self.lm_head.weight = self.model.embed.weight

    def forward(self, x):
        return self.lm_head(self.model(x))


def decoder_profile():
    """Each product runs at a quarter of its roof, and each other op takes 20 µs."""
    found = flopsx.measure(Decoder(), torch.ones(64, dtype=torch.long), backward=True, memory=True)
    timed = retimed(found, lambda op: 4 * op.flops / 1e10 if op.macs else 20e-6)
    return timed.with_peaks("float32=10G,bandwidth=20G")


def labels(page):
    return page.locator("#rows .label").all_text_contents()


def row(page, name):
    return page.locator(f'#rows .row:has(> [title^="{name} "])').first


def picked(page):
    return page.locator("#rows [aria-current] .label").all_text_contents()


def box(page, name):
    return page.locator(f'#flame > [title^="{name} "]').first


def with_findings(profile, *findings):
    copy = replace(profile)
    vars(copy)["analysis"] = replace(profile.analysis, findings=findings)
    return copy
