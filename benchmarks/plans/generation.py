"""Compares plans with the speeds that Qwen has published for Transformers on an H20."""

import contextlib
import json
import tempfile
from pathlib import Path

from flopsx.planning.planner import runner_for
from flopsx.planning.request import Request

_NEW_TOKENS = 2048
_SHARED = {
    **{"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8},
    **{"dtype": "bfloat16", "attn_implementation": "flash_attention_2"},
}
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Each model's sizes, and its tokens a second by the length of the prompt, whose tokens count too.
_RUNS = {
    "Qwen3 8B": ((4096, 12288, 36, 32), {1: 45.32, 30720: 208.98}),
    "Qwen3 32B": ((5120, 25600, 64, 64), {1: 26.24, 30720: 69.16}),
}


def compare() -> None:
    print("\n| model | prompt | predicted | range | published | error |\n|---|--:|--:|--:|--:|--:|")
    for name, (sizes, rates) in _RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            config = _SHARED | dict(zip(_FIELDS, sizes, strict=True))
            Path(folder, "config.json").write_text(json.dumps(config))
            runner = runner_for(Request(folder), lambda doing: contextlib.nullcontext())
        for prompt, rate in rates.items():
            profile = runner.run(Request(name, seq=prompt, new_tokens=_NEW_TOKENS))
            seconds, low, high = profile.with_peaks("H20").analysis.prediction.step
            real = (prompt + _NEW_TOKENS) / rate
            print(
                f"| {name} | {prompt:,} | {seconds:.0f} s | {low:.0f} to {high:.0f} s "
                f"| {real:.0f} s | {seconds / real - 1:+.0%} |"
            )
