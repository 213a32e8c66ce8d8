"""Builds a Transformers or timm model on the meta device, and makes up its inputs."""

import contextlib
import copy
import importlib
import inspect
import itertools
import json
import math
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
from flopsx.planning.strategies.blocks import text_config
from flopsx.planning.techniques.quantization import SCHEMES, Scheme, scheme_in

_TIMM = "timm/"
_DEFAULT_TOKENS = 128
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")

ShowProgress = Callable[[str], contextlib.AbstractContextManager[None]]
_Inputs = dict[str, Any]


class ModelBuilder(ABC):
    """Builds a model anew for each run, since a run changes the model."""

    token = last_token = 0  # the ids of an ordinary token, and of the one that ends a text
    requests_fused_attention = False  # whether the config asks for a library's fused attention
    is_flash = False  # whether that is FlashAttention-2

    @abstractmethod
    def build(self, request: Request) -> nn.Module: ...

    @abstractmethod
    def inputs(self, model: Any, request: Request) -> _Inputs: ...

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def token_ids(self, shape: torch.Size) -> torch.Tensor:
        ids = torch.full(shape, self.token)
        ids[..., -1:] = self.last_token
        return ids

    def quantization(self, request: Request) -> Scheme | None:
        return SCHEMES.get(request.quantize or "")

    def describe_weights(self, request: Request) -> str | None:
        scheme = self.quantization(request)
        return scheme and f"weights quantized to {scheme.name}"

    def notes(self, request: Request, inputs: Collection[str]) -> Iterator[str]:
        if request.seq and not {"input_ids", "input_values", "decoder_input_ids"} & set(inputs):
            yield "--seq has no effect, since the model takes no sequence."


def source_of(request: Request, show_progress: ShowProgress) -> ModelBuilder:
    is_timm = request.name.startswith(_TIMM) and not os.path.exists(request.name)
    return _Timm(request, show_progress) if is_timm else _Transformers(request, show_progress)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}. Install it: pip install {name}") from None


class _Timm(ModelBuilder):
    def __init__(self, request: Request, show_progress: ShowProgress) -> None:
        self._name = request.name.removeprefix(_TIMM)
        with show_progress(f"building {self._name} with timm"):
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


class _Transformers(ModelBuilder):
    def __init__(self, request: Request, show_progress: ShowProgress) -> None:
        with show_progress(f"reading the config of {request.name}"):
            self._library = _library("transformers")
            self._config = config = _read_config(self._library, request)
            self._quantization = vars(config).pop("quantization_config", None) or {}
            self._scheme = scheme_in(self._quantization)
            kernel = str(config._attn_implementation)
            if (
                "flash" in kernel or "flex" in kernel
            ):  # a plan runs no kernel, so it needs no package
                self.requests_fused_attention, self.is_flash = True, kernel == "flash_attention_2"
                config._attn_implementation = None
            settings = vars(config) | vars(text_config(config))
            special = [each for key, each in settings.items() if "token_i" in key]
            self.token = next(each for each in itertools.count(3) if each not in special)
            end = settings.get("eos_token_id")
            self.last_token = end if isinstance(end, int) else self.token
        with show_progress("building the model"):
            try:
                self.build(request)
            except (TypeError, AttributeError, KeyError) as error:
                reason = f"Transformers cannot use this config, which may lack a setting: {error!r}"
                raise ValueError(reason) from error

    def quantization(self, request: Request) -> Scheme | None:
        is_trained = request.train and not request.lora
        return super().quantization(request) or (None if is_trained else self._scheme)

    def describe_weights(self, request: Request) -> str | None:
        if self._quantization and not self.quantization(request):
            why = "cannot be trained" if self._scheme else "is of an unknown kind"
            return f"without the config's quantization, which {why}"
        return super().describe_weights(request)

    def build(self, request: Request) -> nn.Module:
        with torch.device("meta"):
            model: nn.Module = _from_config(self._library, copy.deepcopy(self._config), request)
        model.to("meta")  # some models make a few weights on the CPU
        has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
        if request.dtype is None and has_experts:
            model.to(torch.bfloat16)  # the meta device has grouped matmuls in no other dtype
        return model

    def inputs(self, model: Any, request: Request) -> _Inputs:
        return _inputs(model, self._config, request)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Patches Transformers' checks for packing and padding, which read tensors' values."""
        answers: dict[str, Any] = {"find_packed_sequence_indices": lambda *_, **__: None}
        answers["fast_all"] = lambda mask: True
        with mock.patch.multiple("transformers.masking_utils", create=True, **answers):
            yield

    def notes(self, request: Request, inputs: Collection[str]) -> Iterator[str]:
        yield from super().notes(request, inputs)
        if request.image_size and "pixel_values" not in inputs:
            yield "--image-size has no effect, since the model was given no image."
        most = getattr(text_config(self._config), "max_position_embeddings", None)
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
            # The class may be that of the language model alone, which takes its part of the config.
            text = text_config(config)
            own = text if type(text) is model_class.config_class else config
            return model_class._from_config(own, dtype=dtype)
    # The config names no architecture. Prefer a class with a head for generation, if there is one.
    auto_class = transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        auto_class = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    elif request.new_tokens and type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        auto_class = transformers.AutoModelForSpeechSeq2Seq
    return auto_class.from_config(config, dtype=dtype, trust_remote_code=False)


def _inputs(model: Any, config: Any, request: Request) -> _Inputs:
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name
    main = main if isinstance(main, str) else main[0]
    main = "audio codes" if hasattr(text_config(config), "num_codebooks") else main
    length = request.seq or _DEFAULT_TOKENS
    parts = {"--cp": request.cp, "--tp": request.tp if request.splits_sequence else 1}
    if length % math.prod(parts.values()):
        options = " and ".join(f"{name} {size}" for name, size in parts.items() if size > 1)
        raise ValueError(f"{options} cannot split a sequence of {length:,} tokens evenly")
    tokens = torch.zeros(request.batch, length // request.cp, dtype=torch.long)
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
        is_job = request.optimizer or request.checkpoint or (request.train and request.gpus > 1)
        inputs["use_cache"] = not is_job  # as Trainer does
    return inputs
