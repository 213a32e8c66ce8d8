"""Divides a model's blocks among the stages of a pipeline, and cuts one stage out of the model."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from flopsx.planning.strategies.blocks import blocks_of, text_config
from flopsx.planning.strategies.traffic import on_input
from flopsx.result.grouping import grouped

_PER_BLOCK = ("layer_types", "layers_block_type", "mlp_layer_types")  # the config's lists


class Cut(NamedTuple):
    """The blocks that a run keeps, and how many micro-batches pass before the first backward."""

    blocks: Sequence[int]
    is_first: bool = True
    is_last: bool = True
    in_flight: int = 1


class Outline(NamedTuple):
    """The names of a model's blocks, and of the outermost modules before and after them."""

    before: tuple[str, ...]
    blocks: tuple[str, ...]
    after: tuple[str, ...]


class StageEnd(Exception):
    """Ends the forward pass after a stage's last block, with that block's output."""


def outline_of(model: nn.Module) -> Outline:
    """The blocks are the list with the most parameters, as the decoder's beside a vision tower."""
    lists = grouped(blocks_of(model), lambda each: each[0].rpartition(".")[0])
    if not lists:
        return Outline((), (), ())
    parent = max(
        lists, key=lambda name: sum(map(Tensor.numel, model.get_submodule(name).parameters()))
    )
    names = list(_around(model, "", parent))
    at = names.index(parent)
    return Outline(tuple(names[:at]), tuple(n for n, _ in lists[parent]), tuple(names[at + 1 :]))


def _around(module: nn.Module, prefix: str, parent: str) -> Iterator[str]:
    for name, child in module.named_children():
        if parent.startswith(f"{prefix}{name}."):
            yield from _around(child, f"{prefix}{name}.", parent)
        else:
            yield prefix + name


def check_stages(model: Any, outline: Outline, stages: int) -> None:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ValueError("--pp does not apply to a model with both an encoder and a decoder")
    if stages > len(outline.blocks):
        raise ValueError(f"--pp {stages} is more than the model's {len(outline.blocks)} blocks")


def cuts_of(costs: Sequence[float], head: float, stages: int, passes: int) -> list[Cut]:
    """Splits the blocks evenly, but gives the last stage fewer if its `head` would make it slow.

    In the 1F1B schedule, a stage holds one micro-batch more than the stage after it.
    """
    if stages == 1:
        return [Cut(range(len(costs)))]

    def ranges(last: int) -> list[range]:
        each, more = divmod(len(costs) - last, stages - 1)
        counts = [each + (number >= stages - 1 - more) for number in range(stages - 1)]
        return [range(*ends) for ends in pairwise(accumulate([*counts, last], initial=0))]

    def slowest(split: list[range]) -> float:
        *others, last = (sum(costs[each.start : each.stop]) for each in split)
        return max(*others, last + head)

    best = min(map(ranges, range(len(costs) // stages, -1, -1)), key=slowest)
    return [
        Cut(blocks, number == 0, number == stages - 1, min(stages - number, passes))
        for number, blocks in enumerate(best)
    ]


def cut_out(model: Any, cut: Cut) -> None:
    """Removes the other blocks, and leaves the other stages' weights out of the parameters."""
    outline = outline_of(model)
    parent = model.get_submodule(outline.blocks[0].rpartition(".")[0])
    blocks = [model.get_submodule(name) for name in outline.blocks]
    for number, name in enumerate(outline.blocks):
        if number not in cut.blocks:
            delattr(parent, name.rpartition(".")[2])
    for name in (*outline.before * (not cut.is_first), *outline.after * (not cut.is_last)):
        for module in model.get_submodule(name).modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, key)
                setattr(module, key, parameter.detach())
    kept = list(cut.blocks)
    if not cut.is_last:
        parent.add_module("end", _End(blocks[kept[-1]]))
        kept.append(kept[-1])
    elif not kept:  # the head is a stage by itself
        on_input(model.get_submodule(outline.after[0]), Tensor.requires_grad_)
    if cut.blocks:
        on_input(blocks[kept[0]], Tensor.requires_grad_)
    config = text_config(getattr(model, "config", None))
    if "num_hidden_layers" in getattr(config, "__dict__", ()):
        config.num_hidden_layers = len(kept)  # a model may stop after that many
    for setting in _PER_BLOCK:
        if isinstance(kinds := getattr(config, "__dict__", {}).get(setting), list):
            vars(config)[setting] = [kinds[number] for number in kept] + kinds


class _End(nn.Module):
    """Stands after a stage's last block, and has that block's settings for the model to read."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: each for key, each in vars(block).items() if key[0] != "_"})

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
        raise StageEnd(hidden_states)
