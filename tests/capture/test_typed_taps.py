import pytest
import torch

import flopsx
from tests.capture.internals import context_of

transformers = pytest.importorskip("transformers")

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}
TOKENS = torch.arange(10)[None]
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES)),
    "mixtral, eager experts": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, experts_implementation="eager")
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    ),
}


@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("name", MODELS)
def test_typed_taps_take_95_percent_of_a_training_steps_calls(name, mode):
    model = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), **mode)
    inputs, labels = (torch.ones(2, 3, 32, 32), TOKENS[0, :2]) if name == "resnet" else [TOKENS] * 2
    with flopsx.profile(model, skip=1) as profiler:
        for _ in range(2):
            model(inputs, labels=labels).loss.backward()
            optimizer.step()
            profiler.step()
    calls = sum(op.calls for op in profiler.result().ops)
    boxed = context_of(profiler).recording.boxed_calls()
    print(f"{name}, {mode}: {1 - boxed / calls:.1%} of {calls} calls")
    assert 0 < calls >= 20 * boxed
