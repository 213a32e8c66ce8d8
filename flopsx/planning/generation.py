"""Plans the generation of many tokens by running only the prompt and two or three tokens.

A token's cost rises linearly with the length of the cache, so the middle token gives the mean.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flopsx.capture.modules.regions import region
from flopsx.facade import Profile
from flopsx.planning.editing import COUNTS, peak_bytes, repeated
from flopsx.planning.job import PreparedModel
from flopsx.profiler import Profiler
from flopsx.result.grouping import grouped, sum_by_key
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.parts.memory import Memory
from flopsx.result.parts.plan import Plan
from flopsx.result.ranks import Collective
from flopsx.result.tables import Columns, combine_rows, module_names, node_table, nodes_in

_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")  # it varies by model


class _Run(NamedTuple):
    profile: Profile
    cache_bytes: int
    times: int


@torch.no_grad()
def generate(job: PreparedModel, plan: Plan, with_counts: bool) -> Profile:
    """Profiles generation. Without `with_counts`, fewer tokens run and only memory is right."""
    model, request = job.model, job.request
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ValueError(f"--new-tokens does not apply: {type(model).__name__} generates no text")
    takes = inspect.signature(model.forward).parameters
    has_encoder = getattr(model.config, "is_encoder_decoder", False)
    token = torch.zeros(request.batch, 1, dtype=torch.long, device="meta")
    name = "decoder_input_ids" if has_encoder else "input_ids"
    always: dict[str, Any] = {"use_cache": True, name: token}
    always |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def run(part: str, make: Callable[[], Mapping[str, Any]]) -> tuple[Profile, Any]:
        with Profiler(model, skip=1, memory=True) as profiler:
            inputs = job.with_tokens({**always, **make()})
            profiler.step()
            with region(part), job.running():
                output = job.forward(inputs)
            profiler.step()
        return job.finished(profiler.result()), {**inputs, **output}

    start = {"decoder_input_ids": token} if has_encoder else {}  # a decoder begins with one token
    first, output = run("prefill", lambda: {**job.inputs(), **start, **_empty_cache(model)})
    key = next((key for key in _CACHES if output.get(key) is not None), "")
    carried = {key: output[key]} if key else {}
    if has_encoder:
        carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)

    def decode(index: int, times: int) -> _Run:
        grown = copy.deepcopy(carried)
        _lengthen(grown.get(key), index)
        if not key:  # every token then needs a pass over all those before it
            longer = token.new_zeros(request.batch, output[name].shape[1] + index + 1)
            grown[name] = longer
        # The cache is copied again under the profiler, so that its memory is tracked.
        profile, after = run("decode", lambda: copy.deepcopy(grown))
        return _Run(profile, _cache_bytes(after.get(key)), times)

    count = (request.new_tokens or 1) - 1  # the prompt gives the first token
    samples = {count // 2: count} if count % 2 else {0: count // 2, count - 1: count // 2}
    samples = {count - 1: 0} | (samples if with_counts else {})  # the last token has the peak
    runs = [_Run(first, _cache_bytes(output.get(key)), 1)]
    runs += [decode(index, times) for index, times in samples.items() if count]
    return _joined(runs, plan)


def _empty_cache(model: Any) -> dict[str, Any]:
    """RecurrentGemma fills the cache that it is given, and returns none."""
    if getattr(model.config, "model_type", None) != "recurrent_gemma":
        return {}
    import transformers

    return {"past_key_values": transformers.DynamicCache(config=model.config)}


def _layers(cache: Any) -> Sequence[Any]:
    layers: Sequence[Any] = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return layers


def _lengthen(cache: Any, tokens: int) -> None:
    """Adds positions to a key-value cache. A recurrent layer's state does not grow."""
    for layer in _layers(cache) if tokens else ():
        held = (getattr(layer, "keys", None), getattr(layer, "values", None))
        tensors = [each for each in held if isinstance(each, Tensor) and each.dim() == 4]
        if len(tensors) == 2:
            layer.update(*(t.new_empty(*t.shape[:2], tokens, t.shape[3]) for t in tensors))


def _cache_bytes(cache: Any) -> int:
    layers = [*_layers(cache), *_layers(getattr(cache, "cross_attention_cache", None))]
    held = (each for layer in layers for each in vars(layer).values())
    return sum(t.untyped_storage().nbytes() for t in held if isinstance(t, Tensor) and t.dim())


def _joined(runs: Sequence[_Run], plan: Plan) -> Profile:
    """Adds up the runs' counts, and takes the memory of the run with the highest peak."""
    prefill, decodes = runs[0].profile, [each for each in runs[1:] if each.times]
    fullest = max(runs, key=lambda each: peak_bytes(each.profile))
    trees = [(prefill.total, 1), *((each.profile.total, each.times) for each in decodes)]
    regions = [(each.profile["decode"], each.times) for each in decodes]
    decode_ops = [repeated(op, each.times) for each in decodes for op in each.profile.ops]
    decode_rows = [repeated(row, x.times) for x in decodes for row in x.profile.collectives]
    plan = replace(
        plan,
        prefill_ops=_merged_across_modules(prefill.ops),
        decode_ops=_merged_across_modules(decode_ops),
        cache_bytes=fullest.cache_bytes,
        prefill_collectives=prefill.collectives,
        decode_collectives=combine_rows(Collective, decode_rows),
    )
    return replace(
        prefill,
        plan=plan,
        collectives=combine_rows(Collective, [*prefill.collectives, *decode_rows]),
        total=_summed(trees, fullest.profile.total),
        regions=(*prefill.regions, *([_summed(regions, regions[0][0])] if regions else [])),
        ops=combine_rows(Op, [*prefill.ops, *decode_ops]),
        memory=_as_activations(fullest.profile.memory),
    )


def _summed(trees: Sequence[tuple[Node, int]], fullest: Node) -> Node:
    """Returns the first tree with the counts of all the (tree, times), and `fullest`'s memory."""

    def by_name(table: Columns, column: str) -> dict[str | None, Any]:
        return dict(zip(module_names(table), table[column], strict=True))

    tables = [(node_table(root), times) for root, times in trees]
    first, held = tables[0][0], by_name(node_table(fullest), "memory")
    summed: dict[str, Any] = {"memory": [held.get(name) for name in by_name(first, "name")]}
    for column in (each for each in first if each.rpartition(".")[2] in COUNTS):
        totals = sum_by_key(
            (name, count * times)
            for table, times in tables
            for name, count in by_name(table, column).items()
        )
        summed[column] = [totals[name] for name in by_name(first, "name")]
    return nodes_in(first | summed)[0]


def _merged_across_modules(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Joins the rows of calls that have the same sizes, whichever modules they ran in."""
    anywhere = (op._replace(module=None) for op in ops)
    sizes = grouped(anywhere, lambda op: (op.bytes or 0) // max(1, op.calls))
    return tuple(row for rows in sizes.values() for row in combine_rows(Op, rows))


def _as_activations(memory: Memory | None) -> Memory | None:
    """Counts all but the weights as activations, including a cache made before the step."""
    if memory is None:
        return None
    by_kind = dict.fromkeys(memory.by_kind, 0)
    by_kind |= {kind: memory.by_kind[kind] for kind in ("parameters", "buffers")}
    by_kind["activations"] = memory.peak_bytes - sum(by_kind.values())
    return replace(memory, by_kind=by_kind)
