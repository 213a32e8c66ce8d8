"""Counts the generation of many tokens from the prompt and two of them.

A token's cost rises evenly with the length of the cache, so the one in the middle stands for all.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsx.capture.modules.regions import region
from flopsx.facade import Profile
from flopsx.planning.device_emulation import emulate_device
from flopsx.planning.request import Request
from flopsx.profiler import Profiler
from flopsx.result.cost import PHASES, PhaseCosts, total_cost
from flopsx.result.memory import Memory
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.tables import combine_rows

_CACHES = ("cache", "past_key_values", "cache_params")  # as releases of Transformers call it
_COUNTS = ("macs", "flops", "bytes")


class Generated(NamedTuple):
    profile: Profile
    prefill_ops: tuple[Op, ...]
    decode_ops: tuple[Op, ...]
    cache_bytes: int


class _Stage(NamedTuple):
    profile: Profile
    cache_bytes: int
    times: int


@torch.no_grad()
def generate(
    model: Any, make_inputs: Callable[[], Mapping[str, Any]], request: Request, counted: bool
) -> Generated:
    """Unless it is to be `counted`, only its memory is right."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ValueError(f"--new-tokens does not apply: {type(model).__name__} generates no text")
    model.eval()
    takes = inspect.signature(model.forward).parameters
    is_decoder = getattr(model.config, "is_encoder_decoder", False)
    token = torch.zeros(request.batch, 1, dtype=torch.long, device="meta")
    always: dict[str, Any] = {
        "use_cache": True,
        "decoder_input_ids" if is_decoder else "input_ids": token,
    }
    always |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def run(name: str, make: Callable[[], Mapping[str, Any]]) -> tuple[Profile, Any]:
        with Profiler(model, skip=1, memory=True) as profiler:
            inputs = {**always, **make()}
            profiler.step()
            with region(name), emulate_device(request):
                output = model(**inputs)
            profiler.step()
        return profiler.result(), output

    first, output = run("prefill", lambda: _without(make_inputs(), "decoder_input_ids"))
    key = next((key for key in output if key in _CACHES), None)
    if key is None:
        raise ValueError(f"--new-tokens does not apply: {type(model).__name__} returns no cache")
    carried = {key: output[key]}
    if is_decoder:
        carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)

    def decode(index: int, times: int) -> _Stage:
        grown = copy.deepcopy(carried)
        _lengthen(grown[key], index)
        # The second copy is one whose memory is followed.
        profile, after = run("decode", lambda: copy.deepcopy(grown))
        return _Stage(profile, _cache_bytes(after[key]), times)

    count = (request.new_tokens or 1) - 1  # the prompt gives the first token
    samples = {count // 2: count} if count % 2 else {0: count // 2, count - 1: count // 2}
    samples = {count - 1: 0} | (samples if counted else {})  # the last has the most memory
    stages = [_Stage(first, _cache_bytes(output[key]), 1)]
    stages += [decode(index, times) for index, times in samples.items() if count]
    return _joined(stages)


def _without(inputs: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key != name}


def _layers(cache: Any) -> Sequence[Any]:
    layers: Sequence[Any] = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return layers


def _lengthen(cache: Any, tokens: int) -> None:
    """A recurrent layer has no keys, and its state does not grow."""
    for layer in _layers(cache) if tokens else ():
        held = (getattr(layer, "keys", None), getattr(layer, "values", None))
        tensors = [each for each in held if isinstance(each, Tensor) and each.dim() == 4]
        if len(tensors) == 2:
            layer.update(*(t.new_empty(*t.shape[:2], tokens, t.shape[3]) for t in tensors))


def _cache_bytes(cache: Any) -> int:
    layers = [*_layers(cache), *_layers(getattr(cache, "cross_attention_cache", None))]
    held = (each for layer in layers for each in vars(layer).values())
    return sum(t.untyped_storage().nbytes() for t in held if isinstance(t, Tensor) and t.dim())


def _joined(stages: Sequence[_Stage]) -> Generated:
    prefill, *decodes = stages
    fullest = max(stages, key=lambda each: getattr(each.profile.memory, "peak_bytes", 0))
    decodes = [each for each in decodes if each.times]
    counted = [prefill, *decodes]
    tables = [{node.name: node for node in each.profile.modules} for each in counted]
    held = {node.name: node.memory for node in fullest.profile.modules}

    def whole(node: Node, parts: Sequence[tuple[Node, int]]) -> Node:
        def below(child: Node) -> Node:
            pairs = zip(tables, counted, strict=True)
            found = [(table[child.name], s.times) for table, s in pairs if child.name in table]
            return replace(whole(child, found), memory=held.get(child.name))

        return replace(
            node,
            calls=sum(part.calls * times for part, times in parts),
            own=PhaseCosts(**_costs([(part.own, times) for part, times in parts])),
            children=tuple(map(below, node.children)),
            **_costs(parts),
        )

    total = whole(prefill.profile.total, [(each.profile.total, each.times) for each in counted])
    regions = [(each.profile["decode"], each.times) for each in decodes]
    decode_ops = list(_repeated(decodes))
    profile = replace(
        prefill.profile,
        total=replace(total, memory=fullest.profile.total.memory),
        regions=(*prefill.profile.regions, *([whole(regions[0][0], regions)] if regions else [])),
        ops=combine_rows(Op, [*prefill.profile.ops, *decode_ops]),
        memory=_as_activations(fullest.profile.memory),
    )
    return Generated(profile, _few(prefill.profile.ops), _few(decode_ops), fullest.cache_bytes)


def _costs(parts: Sequence[tuple[PhaseCosts, int]]) -> dict[str, Any]:
    def times(cost: Any, count: int) -> Any:
        return replace(cost, **{name: getattr(cost, name) * count for name in _COUNTS})

    return {
        phase: total_cost(times(getattr(part, phase), count) for part, count in parts)
        for phase in PHASES
    }


def _repeated(stages: Sequence[_Stage]) -> Iterator[Op]:
    for stage in stages:
        for op in stage.profile.ops:
            names = ("calls", "masked_macs", *_COUNTS)
            yield op._replace(**{name: getattr(op, name) * stage.times for name in names})


def _few(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Rows of calls that are alike, whatever their modules."""
    sizes: dict[int, list[Op]] = {}
    for op in ops:
        sizes.setdefault(op.bytes // max(1, op.calls), []).append(op._replace(module=None))
    return tuple(row for rows in sizes.values() for row in combine_rows(Op, rows))


def _as_activations(memory: Memory | None) -> Memory | None:
    """All but the weights: the cache was made outside the step, but forward passes fill it."""
    if memory is None:
        return None
    by_kind = dict.fromkeys(memory.by_kind, 0)
    by_kind |= {kind: memory.by_kind[kind] for kind in ("parameters", "buffers")}
    by_kind["activations"] = memory.peak_bytes - sum(by_kind.values())
    return replace(memory, by_kind=by_kind)
