"""Plans quantized weights: the memory that they take, and the traffic of their products."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.facade import Profile
from flopsx.planning.editing import with_ops
from flopsx.planning.strategies.blocks import head_of, linear_sides, stacked_experts
from flopsx.result.op import Op

# Finding an input's scale and casting it to 8 bits takes as long as moving this many bytes an
# element, in the measurements of vLLM's kernels that docs/prediction.md names.
CASTING_BYTES = 9
_SKIPPING = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
_ROUTERS = ("gate", "router")


class Scheme(NamedTuple):
    """`size` is the bytes for a weight, with its share of the scales and zero points."""

    name: str
    size: float
    skipped: tuple[str, ...] = ()


def _grouped(bits: int, group: int | None) -> Scheme:
    scales = (2 + bits / 8) / group if group and group > 0 else 0
    return Scheme(f"int{bits}", bits / 8 + scales)


SCHEMES = {
    "int4": _grouped(4, 128),
    "int8": _grouped(8, None),
    "nf4": Scheme("nf4", 1 / 2 + 1 / 64),  # its scales are quantized too, as in QLoRA
    "fp8": Scheme("fp8", 1),
}


def scheme_in(settings: Mapping[str, Any]) -> Scheme | None:
    """Reads a config's `quantization_config`. An unknown method gives None."""
    method = f"{settings.get('quant_method')} {settings.get('quant_algo')}".lower()
    groups = (settings.get("config_groups") or {}).values()
    weights = next((each.get("weights") for each in groups if isinstance(each, dict)), None)
    weights = weights or settings
    bits = weights.get("bits") or weights.get("num_bits") or weights.get("w_bit")
    if settings.get("load_in_4bit"):
        is_nested = settings.get("bnb_4bit_use_double_quant")
        scheme = SCHEMES["nf4"] if is_nested else Scheme("nf4", 1 / 2 + 4 / 64)
    elif settings.get("load_in_8bit") or "eetq" in method:
        scheme = SCHEMES["int8"]
    elif "fp8" in method or (bits == 8 and weights.get("type") == "float"):
        scheme = SCHEMES["fp8"]
    elif "fp4" in method:
        scheme = Scheme("fp4", 1 / 2 + 1 / (32 if "mx" in method else 16))
    elif isinstance(bits, int) and 0 < bits <= 8:
        scheme = _grouped(bits, weights.get("group_size"))
    else:
        return None
    return scheme._replace(skipped=tuple(n for key in _SKIPPING for n in settings.get(key) or ()))


def quantize(model: nn.Module, scheme: Scheme) -> dict[str, list[Tensor]]:
    """Shrinks the linear layers and experts, but for the head. Returns the weights by module."""
    patterns = [
        each[3:] if each.startswith("re:") else re.escape(each).replace(r"\*", ".*")
        for each in scheme.skipped
    ]
    head, experts, found = head_of(model), stacked_experts(model), {}
    for name, module in model.named_modules():
        if module is head or name.rpartition(".")[2] in (*_ROUTERS, "lora_A", "lora_B"):
            continue
        if not (linear_sides(module) or module in experts):
            continue
        if not any(re.search(rf"(^|\.){each}($|\.)", name) for each in patterns):
            own = module.named_parameters(recurse=False)
            found[name] = [each for key, each in own if each.dim() > 1 and "_proj_" not in key]
    for weight in (each for weights in found.values() for each in weights):
        set_storage_bytes(weight.requires_grad_(False), weight.numel() * scheme.size)
    return found


def with_packed_products(
    profile: Profile, weights: Mapping[str, list[Tensor]], scheme: Scheme
) -> Profile:
    def changed(op: Op) -> Iterator[Op]:
        if not (op.family == "product" and op.shapes and (own := weights.get(op.module or ""))):
            yield op
            return
        *_, (rows, *_), shape = [each for each in op.shapes if len(each) > 1]
        count = min(shape[0], rows) if len(shape) == 3 else 1  # the experts that may be read
        elements, size = op.calls * count * shape[-1] * shape[-2], own[0].itemsize
        copy = op._replace(family="copy", shapes=None, macs=0, flops=0)
        if scheme.name == "nf4" and rows > 1:  # bitsandbytes has a fused kernel only for one row
            yield copy._replace(name="dequantize", bytes=int(elements * (size + scheme.size)))
            yield op
            return
        op = op._replace(bytes=max(0, (op.bytes or 0) - int(elements * (size - scheme.size))))
        if scheme.name == "fp8" and op.phase != "backward":
            yield copy._replace(name="quantize", bytes=op.calls * rows * shape[-2] * CASTING_BYTES)
            op = op._replace(dtype="float8_e4m3fn")
        yield op

    return with_ops(profile, (each for op in profile.ops for each in changed(op)))
