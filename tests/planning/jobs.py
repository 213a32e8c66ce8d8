"""Small configs, and the plans that the command line makes of them."""

import json

import flopsx
from flopsx.cli.main import main

SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT = {"intermediate_size": 256, "vocab_size": 1024, **SIZES}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **TEXT},
    "gpt2": {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{"n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": 1024},
        **{"bos_token_id": 0, "eos_token_id": 0},
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
    "bert": {"model_type": "bert", "architectures": ["BertForMaskedLM"], **TEXT, **NO_DROPOUT},
    "t5": {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **{"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4},
        **{"vocab_size": 1024, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    },
    "vit": {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        **{"intermediate_size": 256, "image_size": 64, "patch_size": 8, **SIZES},
    },
    "resnet": {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        **{"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [3, 3], "image_size": 96},
    },
    "mixtral": {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        **{"num_key_value_heads": 4, "dtype": "bfloat16", **TEXT},
        **{"hidden_size": 64, "intermediate_size": 64, "vocab_size": 256},
    },
}
LLAMA_8B = {
    **CONFIGS["llama"],
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    **{"max_position_embeddings": 16384, "dtype": "bfloat16"},
}


def planned(folder, config, options=""):
    """The saved profile, or else the exit status."""
    (folder / "config.json").write_text(json.dumps(config))
    status = main(["model", str(folder), "-o", f"{folder}/p.json", *options.split()])
    return status or flopsx.load(folder / "p.json")
