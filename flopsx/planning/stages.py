"""Turns the profile of a whole model into that of a pipeline."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from flopsx.facade import Profile
from flopsx.planning.editing import node_at, peak_bytes, with_nodes
from flopsx.planning.job import PreparedModel
from flopsx.planning.request import Request
from flopsx.planning.strategies.blocks import head_of
from flopsx.planning.strategies.data_parallel import weights_of
from flopsx.planning.strategies.pipeline import Cut, Outline, cuts_of
from flopsx.planning.strategies.traffic import collective
from flopsx.result.node import Node
from flopsx.result.parts.plan import Stage
from flopsx.result.ranks import Collective


def pipelined(
    whole: Profile, job: PreparedModel, outline: Outline, run: Callable[[Cut], Profile]
) -> Profile:
    """Returns the profile of a pipeline, with the memory of its fullest stage.

    `run` profiles one stage, with all the micro-batches that it holds at once.
    """
    request, blocks = job.request, [whole[name] for name in outline.blocks]
    head = sum(whole[name].forward.macs or 0 for name in outline.after)
    cuts = cuts_of(
        [each.forward.macs or 0 for each in blocks], head, request.pp, request.accumulate
    )
    stages = [
        Stage(
            (
                *outline.before * cut.is_first,
                *(outline.blocks[number] for number in cut.blocks),
                *outline.after * cut.is_last,
            ),
            len(cut.blocks),
        )
        for cut in cuts
    ]
    runs = {number: run(cuts[number]) for number in _maybe_fullest(cuts, blocks)}
    number = max(runs, key=lambda each: peak_bytes(runs[each]))
    fullest, size = runs[number], hidden_bytes(blocks[0], job.dtype.itemsize)
    rows = [row for row in whole.collectives if row.module != "" or row.group != "data"]
    for cut, stage in zip(cuts, stages, strict=True):
        rows += transfers(cut, stage.modules[0], size, request)
        if cut.is_first or cut.is_last:
            rows += _outside_blocks(runs[request.pp - 1 if cut.is_last else 0], stage, cut)
    rows += tied_sums(job, (stages[0].modules[0], stages[-1].modules[-1]))

    def memory(node: Node, name: str | None) -> dict[str, Any]:
        held = stages[number].modules
        if not name or any(
            f"{name}.".startswith(f"{n}.") or n.startswith(f"{name}.") for n in held
        ):
            return {"memory": node_at(fullest, name).memory}
        return {"memory": node.memory and replace(node.memory, at_peak_bytes=0)}

    assert whole.plan is not None
    plan = replace(whole.plan, stages=tuple(stages), fullest_stage=number)
    return replace(
        with_nodes(whole, memory), memory=fullest.memory, collectives=tuple(rows), plan=plan
    )


def hidden_bytes(block: Node, itemsize: int) -> int:
    return prod((block.output_shapes or ((0,),))[0]) * itemsize


def transfers(cut: Cut, module: str, size: int, request: Request) -> Iterator[Collective]:
    """Each micro-batch sends its hidden state on, and the gradient of that comes back."""
    ways = [("send", "forward"), ("recv", "backward")] * (not cut.is_last)
    ways += [("recv", "forward"), ("send", "backward")] * (not cut.is_first)
    for name, phase in ways:
        yield collective(name, module, phase, "pipeline", 2, size, request.accumulate)


def tied_sums(job: PreparedModel, modules: Sequence[str]) -> Iterator[Collective]:
    """The first and the last stage each hold a tied embedding, and sum its gradients."""
    head, request = head_of(job.model), job.request
    names = [
        name
        for name, each in job.model.named_parameters(remove_duplicate=False)
        if each is getattr(head, "weight", None)
    ]
    if len(names) > 1 and (weight := head.weight).requires_grad:
        size = weights_of([weight], False).gradient_bytes(request)
        yield from (collective("all_reduce", n, "optimizer", "pipeline", 2, size) for n in modules)


def _outside_blocks(run: Profile, stage: Stage, cut: Cut) -> Iterator[Collective]:
    """Yields the stage's own data-parallel collectives for the embedding or the head."""
    for row in run.collectives:
        if row.module == "" and row.group == "data":
            yield row._replace(module=stage.modules[0 if cut.is_first else -1])


def _maybe_fullest(cuts: Sequence[Cut], blocks: Sequence[Node]) -> Iterator[int]:
    """Yields the stages that may have the highest peak.

    An earlier stage holds more micro-batches, so a later one can exceed it only with more weights,
    or with the loss.
    """
    most = -1
    for number, cut in enumerate(cuts):
        size = sum(blocks[each].param_bytes or 0 for each in cut.blocks)
        if size > most or cut.is_last:
            yield number
        most = max(most, size)
