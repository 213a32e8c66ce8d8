import json

import pytest

import flopsx
from flopsx.cli.main import main

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}


@pytest.fixture
def count(tmp_path):
    def count_model(model, *options):
        if isinstance(model, dict):
            pytest.importorskip("transformers")
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = str(tmp_path)
        status = main(["model", model, "-o", f"{tmp_path}/p.json", *options])
        return status or flopsx.load(tmp_path / "p.json")

    return count_model


def test_a_70b_model_is_counted_from_its_config(count, capsys):
    profile = count(LLAMA_70B, "--batch", "2", "--seq", "512", "--train", "--peaks", "H100 SXM")
    assert profile.total.params == 70_553_706_496
    layer = 2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672 + 2 * 512 * 8192
    assert profile["model.layers"].forward.macs == 80 * 1024 * layer
    assert profile["model.layers"].backward.macs == 2 * 80 * 1024 * layer
    printed = capsys.readouterr()
    assert "flopsx: counting on the meta device" in printed.err
    assert "bfloat16 989T FLOP/s" in printed.out


@pytest.mark.parametrize(
    ("config", "module", "macs"),
    [
        ({"model_type": "bert", **SIZES}, "encoder.layer.0.intermediate", 3 * 10 * 64 * 128),
        ({"model_type": "gpt2", "n_embd": 48}, "lm_head", 3 * 10 * 48 * 50257),
        ({"model_type": "t5", "num_layers": 1}, "lm_head", 3 * 10 * 512 * 32128),
        ({"model_type": "bart", "d_model": 64}, "lm_head", 3 * 10 * 64 * 50265),
        ({"model_type": "vit", **SIZES}, "embeddings", 3 * 196 * 768 * 64),
        (
            {"model_type": "mixtral", "num_key_value_heads": 4, "num_hidden_layers": 1, **SIZES},
            "model.layers.0.mlp.experts",
            3 * 10 * 2 * 3 * 64 * 128,
        ),
    ],
    ids=["bert", "gpt2", "t5", "bart", "vit", "mixtral"],
)
def test_other_kinds_of_model_get_inputs(count, config, module, macs):
    assert count(config, "--batch", "3", "--seq", "10", "--train")[module].forward.macs == macs


def test_a_model_s_own_code_runs_only_when_asked(count, tmp_path, capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", f"{tmp_path}/cache")
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig): model_type = 'own'\n"
        "class Model(transformers.BertModel): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config = {"model_type": "own", "auto_map": classes, **SIZES}
    assert count(config) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert count(config, "--trust-remote-code")["pooler"].forward.macs == 64 * 64
    assert (tmp_path / "ran").exists()


def test_a_bad_config_is_refused(count, capsys):
    assert count({"hidden_size": 1}) == count("./missing") == 2
    errors = capsys.readouterr().err
    assert "model_type" in errors
    assert "no such file" in errors


@pytest.mark.slow
def test_a_timm_model_is_counted(count):
    try:
        import timm  # noqa: F401
    except (ImportError, RuntimeError) as error:  # torchvision's error beside another torch
        pytest.skip(f"timm cannot be imported here, as it can in scripts/test-slow: {error}")
    profile = count("timm/resnet18.a1_in1k", "--batch", "2")
    assert profile.total.params == 11_689_512
    assert profile["conv1"].forward.macs == 2 * 112 * 112 * 64 * 3 * 7 * 7
    larger = count("timm/vit_tiny_patch16_224", "--image-size", "320", "--train")
    assert larger["patch_embed"].backward.macs == 400 * 768 * 192
    assert count("timm/no_such_model") == 2
