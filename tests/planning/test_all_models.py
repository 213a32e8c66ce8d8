"""Every causal language model of Transformers, from its default config."""

import contextlib
import json

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from flopsx.planning.planner import plan
from flopsx.planning.request import Request
from tests.planning.jobs import planned

# What a refusal may say. The rest are errors that the model's code raises on real tensors too.
TRUE_REASONS = (
    "failed while building the model",
    "failed while reading the config",
    "reads the values of tensors",
    "can be made up",
    "must be int, not NoneType",
    "only contain LinearAttention layers",
    "shared_kv_states cannot be None",
    "Expected input batch_size (0)",
    "Input language unknown",
)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CLASSES)
def test_a_model_is_planned_or_refused_for_a_true_reason(name, tmp_path):
    config = {"model_type": name, "architectures": [CLASSES[name]]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    request = Request(str(tmp_path), seq=16, train=True, optimizer="adamw")
    try:
        macs = plan(request, None, contextlib.nullcontext).total.backward.macs
    except ValueError as error:
        if not any(reason in str(error) for reason in TRUE_REASONS):
            raise
        pytest.skip(str(error))
    assert macs > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["phi3", "llama4_text", "qwen3_next", "qwen3_moe"])
def test_other_architectures_split_their_products(name, tmp_path):
    config = {"model_type": name, "num_hidden_layers": 4}
    job = "--train --seq 64 --dtype bfloat16-master"
    alone, split = (planned(tmp_path, config, f"{job} {more}") for more in ("", "--tp 2"))
    assert split.total.params == alone.total.params
    assert split.total.forward.macs / alone.total.forward.macs == pytest.approx(0.5, abs=0.03)
