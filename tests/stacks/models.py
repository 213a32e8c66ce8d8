"""Tiny language models, a tokenizer for them, and their MACs by hand."""

import pytest

WIDTH, INNER, VOCABULARY = 16, 32, 24
PROJECTIONS = 4 * WIDTH * WIDTH  # of attention, for each token
MLP = 3 * WIDTH * INNER
HEAD = WIDTH * VOCABULARY
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
# Four steps, of which the callback observes three.
TRAINING = {
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def llama():
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(eos_token_id=1, **SIZES))


def tokenizer():
    """Each word is a token: w2, w3 and so on."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    names = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, VOCABULARY))]
    words = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def text(words):
    return "".join(f" w{2 + index}" for index in range(words))


def dataset(row):
    return pytest.importorskip("datasets").Dataset.from_list([row] * 64)


def block(queries, keys=None):
    """The forward MACs of Llama's block on one sequence."""
    return queries * (PROJECTIONS + MLP + 2 * WIDTH * (keys or queries))


def work(profile):
    return profile.steps, profile.samples, profile.tokens


def assert_only_trains(profile):
    assert not profile.run.evaluation
    assert not profile.analysis.is_lower_bound
    assert profile.unused_parameters == ()
    assert (profile.total.optimizer.macs, profile.total.optimizer.flops > 0) == (0, True)
