"""Builds a Transformers or timm model on the meta device, and makes up its inputs."""

import contextlib
import copy
import importlib
import inspect
import json
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from flopsx.planning.request import Request

_TIMM = "timm/"
_DEFAULT_TOKENS = 128
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")

Stage = Callable[[str], contextlib.AbstractContextManager[None]]
_Inputs = dict[str, Any]


class Source(ABC):
    """Builds a model anew for each run, since a run changes the model."""

    @abstractmethod
    def build(self, request: Request) -> nn.Module: ...

    @abstractmethod
    def inputs(self, model: Any, request: Request) -> _Inputs: ...

    def running(self, request: Request) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def notes(self, request: Request, inputs: Collection[str]) -> Iterator[str]:
        if request.seq and not {"input_ids", "input_values", "decoder_input_ids"} & set(inputs):
            yield "--seq has no effect, since the model takes no sequence."


def source_of(request: Request, stage: Stage) -> Source:
    is_timm = request.name.startswith(_TIMM) and not os.path.exists(request.name)
    return _Timm(request, stage) if is_timm else _Transformers(request, stage)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}. Install it: pip install {name}") from None


class _Timm(Source):
    def __init__(self, request: Request, stage: Stage) -> None:
        self._name = request.name.removeprefix(_TIMM)
        with stage(f"building {self._name} with timm"):
            self._timm = _library("timm")
            if not self._timm.is_model(self._name):
                raise ValueError("timm has no such model; timm.list_models() has their names")

    def build(self, request: Request) -> nn.Module:
        size = request.image_size
        with torch.device("meta"):
            model = self._timm.create_model(self._name, pretrained=False)
            if size and model.pretrained_cfg.get("fixed_input_size"):
                model = self._timm.create_model(self._name, pretrained=False, img_size=size)
        built: nn.Module = model.to(getattr(torch, request.weight_dtype or "float32"))
        return built

    def inputs(self, model: Any, request: Request) -> _Inputs:
        channels, *sides = model.pretrained_cfg["input_size"]
        sides = [request.image_size] * 2 if request.image_size else sides
        images = torch.empty(request.batch, channels, *sides, dtype=next(model.parameters()).dtype)
        return {next(iter(inspect.signature(model.forward).parameters)): images}


class _Transformers(Source):
    def __init__(self, request: Request, stage: Stage) -> None:
        with stage(f"reading the config of {request.name}"):
            self._library = _library("transformers")
            self._config = _read_config(self._library, request)
        with stage("building the model"):
            self._unused = [self._build(request)]

    def build(self, request: Request) -> nn.Module:
        return self._unused.pop() if self._unused else self._build(request)

    def _build(self, request: Request) -> nn.Module:
        with torch.device("meta"):
            model: nn.Module = _from_config(self._library, copy.deepcopy(self._config), request)
        has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
        if request.dtype is None and has_experts:
            model.to(torch.bfloat16)  # the meta device has grouped matmuls in no other dtype
        return model

    def inputs(self, model: Any, request: Request) -> _Inputs:
        return _inputs(model, self._config, request)

    @contextlib.contextmanager
    def running(self, request: Request) -> Iterator[None]:
        """Patches Transformers' checks for packing and padding, which read tensors' values."""
        answers: dict[str, Any] = {"find_packed_sequence_indices": lambda *_, **__: None}
        if request.optimizer or request.checkpoint or request.new_tokens:
            answers["fast_all"] = lambda mask: True
        with mock.patch.multiple("transformers.masking_utils", create=True, **answers):
            yield

    def notes(self, request: Request, inputs: Collection[str]) -> Iterator[str]:
        yield from super().notes(request, inputs)
        if request.image_size and "pixel_values" not in inputs:
            yield "--image-size has no effect, since the model was given no image."
        if getattr(self._config, "quantization_config", None):
            yield "The config's quantization was left out, so the weights are planned too large."
        most = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        length = (request.seq or _DEFAULT_TOKENS) + (request.new_tokens or 0)
        if "input_ids" in inputs and isinstance(most, int) and 0 < most < length:
            yield f"The config allows {most:,} positions, and this job has {length:,}."


def _readable(request: Request, folder: str) -> str:
    """Returns the name for Transformers to read. For a local config, that is a copy in `folder`.

    Transformers refuses the encodings that Windows saves, and does not say where a file is broken.
    """
    name = request.name
    if not os.path.exists(name):
        if name.endswith(".json") or name.startswith(("/", ".", "~")):
            raise ValueError("there is no such file or folder")
        return name
    path = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(settings).__name__}")
    if request.trust_remote_code and "auto_map" in settings:
        return name  # the model's code lies beside the original
    Path(folder, "config.json").write_text(json.dumps(settings))
    return folder


def _read_config(transformers: Any, request: Request) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        name, is_trusted = _readable(request, folder), request.trust_remote_code
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=is_trusted)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise ValueError(str(error).replace(folder, request.name)) from error
            raise ValueError(
                "this model comes with code of its own, which is only run with --trust-remote-code"
            ) from None
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False  # this setting would download the backbone's weights
    for setting in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(config, setting, 0):
            setattr(config, setting, 0.0)  # training would skip layers at random
    return config


def _from_config(transformers: Any, config: Any, request: Request) -> Any:
    asked = request.weight_dtype
    dtype = getattr(torch, asked) if asked else config.dtype or torch.float32
    own_code = getattr(config, "auto_map", None) or {}
    if request.trust_remote_code and (auto := [name for name in _AUTO_CLASSES if name in own_code]):
        return getattr(transformers, auto[0]).from_config(
            config, dtype=dtype, trust_remote_code=True
        )
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            model_class: Any = kind
            return model_class._from_config(config, dtype=dtype)
    # The config names no architecture. Prefer a class with a head for generation, if there is one.
    auto_class = transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        auto_class = transformers.AutoModelForCausalLM
    return auto_class.from_config(config, dtype=dtype, trust_remote_code=False)


def _inputs(model: Any, config: Any, request: Request) -> _Inputs:
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name
    main = main if isinstance(main, str) else main[0]
    tokens = torch.zeros(request.batch, request.seq or _DEFAULT_TOKENS, dtype=torch.long)
    inputs: _Inputs = {}
    if main == "input_ids":
        inputs[main] = tokens
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        shape = (request.batch, config.num_mel_bins, 2 * config.max_source_positions)
        inputs[main] = torch.empty(shape, dtype=model.dtype)
    elif main == "input_values":
        inputs[main] = torch.empty(request.batch, request.seq or 16_000, dtype=model.dtype)
    elif main != "pixel_values":
        raise ValueError(
            f"no {main} can be made up for this model: give flopsx.measure() real inputs"
        )
    # A model that compares images with text needs both. A model that generates needs only text.
    if main == "pixel_values" or ("pixel_values" in takes and not model.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = request.image_size or getattr(vision, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else size
        image = (getattr(vision, "num_channels", 3), *sides)
        inputs["pixel_values"] = torch.empty(request.batch, *image, dtype=model.dtype)
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    if request.train and "labels" in takes and model.can_generate():
        inputs["labels"] = tokens
    if "use_cache" in takes and model.can_generate():
        inputs["use_cache"] = not (request.optimizer or request.checkpoint)  # as Trainer does
    return inputs
