"""Estimates a layout's time and memory from short runs, which keep one block of each kind.

A full plan takes a second or more. The layouts of a search differ mostly in how they divide the
same blocks among stages and replicas, so they can share those runs.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from flopsx.analysis.op_groups import grouped
from flopsx.analysis.prediction.capacity import needed_bytes
from flopsx.analysis.prediction.step import Estimate, StepModel, Stretch, summed
from flopsx.analysis.roofline import Roofline
from flopsx.facade import Profile
from flopsx.hardware.cards import override
from flopsx.planning.request import MASTER, Request
from flopsx.planning.runner import Runner
from flopsx.planning.stages import hidden_bytes, transfers
from flopsx.planning.strategies.blocks import text_config
from flopsx.planning.strategies.data_parallel import (
    Weights,
    collectives_of,
    lasting_bytes,
    weights_of,
)
from flopsx.planning.strategies.pipeline import Cut, check_stages, cuts_of, outline_of
from flopsx.planning.strategies.traffic import collective
from flopsx.planning.training import Step
from flopsx.result.op import Op
from flopsx.result.parts.plan import Plan
from flopsx.result.ranks import Collective

_PASSES = 2  # a short run accumulates, so that its gradients are there all through the step
_Counted = tuple[str, Weights, int]  # a unit's name, its weights, and how many such a stage has


class Estimated(NamedTuple):
    step: Estimate
    peak_bytes: int
    needed_bytes: int


class _Part(NamedTuple):
    """A block, or what comes before or after the blocks, in one micro-batch."""

    name: str
    stretches: Sequence[Stretch]
    macs: int
    kept_bytes: int
    weights: Sequence[Weights]


class _Parts(NamedTuple):
    """`spare_bytes` is what a stage needs beyond what it keeps, without and with the loss."""

    before: _Part
    blocks: Sequence[_Part]
    after: _Part
    outside: Sequence[Weights]  # those before and after the blocks, with a tied weight once
    spare_bytes: tuple[float, float]
    hidden_bytes: int
    update_seconds: float  # for one parameter
    profile: Profile


class Estimator:
    def __init__(self, runner: Runner, request: Request, peaks: str) -> None:
        self._runner, self.hardware = runner, override(None, peaks)
        self.model: Any = runner.source.build(request)
        self.outline = outline_of(self.model)
        if not self.outline.blocks:
            raise ValueError(f"--search does not apply: {type(self.model).__name__} has no blocks")
        kinds = grouped(range(len(self.outline.blocks)), self._kind_of)
        self._firsts = [kinds[self._kind_of(n)][0] for n in range(len(self.outline.blocks))]
        self._parts = cache(self._run)

    def estimate(self, request: Request) -> Estimated:
        if request.pp > 1:
            check_stages(self.model, self.outline, request.pp)
        dtype = MASTER if request.has_master else request.dtype
        parts = self._parts(
            request._replace(
                gpus=request.tp * request.cp * request.ep,
                pp=1,
                accumulate=_PASSES,
                shard=None,
                dtype=dtype,
                sequence_parallel=request.splits_sequence,
            )
        )
        model = _model_for(parts.profile, request)
        costs = [each.macs for each in parts.blocks]
        cuts = cuts_of(costs, parts.after.macs, request.pp, request.accumulate)
        sending = cache(lambda name, weights: self._sending(name, weights, parts, request, model))
        stages, peaks = [], []
        for cut in cuts:
            blocks = grouped(cut.blocks, self._firsts.__getitem__)
            held = [(parts.blocks[first], len(each)) for first, each in blocks.items()]
            units = [(part.name, each, count) for part, count in held for each in part.weights]
            ends = [parts.before] * cut.is_first + [parts.after] * cut.is_last
            outside = parts.outside if len(ends) == 2 else [w for n in ends for w in n.weights]
            units += [("", each, 1) for each in outside]
            held += [(each, 1) for each in ends]
            work = [(part.stretches, count * request.accumulate) for part, count in held]
            work += [(sending(name, weights), count) for name, weights, count in units]
            work.append((model.stretches((), _between_stages(cut, parts, request)), 1))
            stages.append(summed(work))
            kept = cut.in_flight * sum(count * part.kept_bytes for part, count in held)
            peaks.append(_peak_bytes(units, kept, parts.spare_bytes[: 1 + cut.is_last], request))
        peak = int(max(peaks))
        return Estimated(model.step(stages), peak, needed_bytes(peak, request.gpus > 1))

    def _kind_of(self, number: int) -> Hashable:
        block = self.model.get_submodule(self.outline.blocks[number])
        config = text_config(getattr(self.model, "config", None))
        kinds = getattr(config, "layer_types", None)
        return kinds and kinds[number], *(each.shape for each in block.parameters())

    @staticmethod
    def _sending(
        name: str, weights: Weights, parts: _Parts, request: Request, model: StepModel
    ) -> list[Stretch]:
        """Returns what data parallelism and the optimizer do for a unit's weights in a step."""
        *passes, update = model.stretches((), collectives_of(name, weights, request))
        shards = 1 if request.shard in (None, "ddp") else weights.replicas(request)
        return [*passes, update._replace(device=parts.update_seconds * weights.trained / shards)]

    def _run(self, request: Request) -> _Parts:
        kept, outline = sorted(set(self._firsts)), self.outline
        whole = self._runner.step(request, Cut(kept))
        first = self._runner.step(request, Cut(kept, is_last=False))
        plan = Plan("", request.batch, is_flash=self._runner.source.is_flash)
        profile = replace(whole.profile, hardware=self.hardware, plan=plan)
        model = _model_for(profile, request)
        units = {unit.name: unit for unit in whole.units}
        names = [outline.blocks[number] for number in kept]

        def owner(row: Op | Collective) -> str:
            inside = (n for n in (*names, *outline.before) if f"{row.module}.".startswith(f"{n}."))
            return "optimizer" if row.phase == "optimizer" else next(inside, "")

        ops = grouped(profile.ops, owner)
        rows = grouped((n for n in profile.collectives if "data" not in (n.group or "")), owner)

        def part(owners: Sequence[str], kept_bytes: int, weights: Sequence[Weights]) -> _Part:
            own = [op for name in owners for op in ops.get(name, ())]
            stretches = model.stretches(own, (n for name in owners for n in rows.get(name, ())))
            macs = sum(op.macs or 0 for op in own if op.phase == "forward")
            return _Part(owners[0], summed([(stretches, 1 / _PASSES)]), macs, kept_bytes, weights)

        def weights(modules: Sequence[str]) -> list[Weights]:
            found = (p for n in modules for p in units[""].module.get_submodule(n).parameters())
            return [weights_of(list(found), False)]

        blocks = {
            number: part([name], _kept(profile, name), units[name].weights)
            for number, name in zip(kept, names, strict=True)
        }
        in_blocks = sum(each.kept_bytes for each in blocks.values())
        before = _kept(first.profile, None) - in_blocks
        trained = sum(each.trained for unit in whole.units for each in unit.weights)
        updates = (op for op in ops.get("optimizer", ()) if op.family != "copy")
        return _Parts(
            part(outline.before or ["?"], before, weights(outline.before)),
            [blocks[number] for number in self._firsts],
            part([""], _kept(profile, None) - in_blocks - before, weights(outline.after)),
            units[""].weights,
            (_spare(first, request), _spare(whole, request)),
            hidden_bytes(profile[names[0]], next(units[""].module.parameters()).itemsize),
            model.stretches(updates, ())[-1].device / max(1, trained),
            profile,
        )


def _model_for(profile: Profile, request: Request) -> StepModel:
    assert profile.plan is not None
    return StepModel(Roofline(profile), True, replace(profile.plan, layout=request.layout))


def _kept(profile: Profile, name: str | None) -> int:
    memory = (profile.total if name is None else profile[name]).memory
    return memory.activation_bytes if memory else 0


def _spare(run: Step, request: Request) -> float:
    lasting = sum(lasting_bytes(each, request) for unit in run.units for each in unit.weights)
    peak = run.profile.memory.peak_bytes if run.profile.memory else 0
    return peak - lasting - _kept(run.profile, None)


def _between_stages(cut: Cut, parts: _Parts, request: Request) -> Iterator[Collective]:
    yield from transfers(cut, "", parts.hidden_bytes, request)
    ends = (*parts.before.weights, *parts.after.weights)
    tied = sum(n.summed_bytes(request) for n in ends)
    tied -= sum(n.summed_bytes(request) for n in parts.outside)
    if tied > 0 and cut.is_first != cut.is_last:
        yield collective("all_reduce", "", "optimizer", "pipeline", 2, tied)


def _peak_bytes(
    units: Sequence[_Counted], kept: int, spare: Sequence[float], request: Request
) -> float:
    """The peak lies in a block's backward pass, or in the loss if `spare` has a second item."""
    lasting = sum(count * lasting_bytes(weights, request) for _, weights, count in units)
    if request.accumulate == 1 and request.shard in (None, "ddp") and not request.has_master:
        # The gradients then appear only as the activations are freed.
        kept = max(0, kept - sum(count * weights.trained_bytes for _, weights, count in units))
    buffers = _buffer_bytes(units, request)
    return lasting + kept + max(a + b for a, b in zip(spare, buffers, strict=False))


def _buffer_bytes(units: Sequence[_Counted], request: Request) -> tuple[int, int]:
    """Returns what FSDP has gathered, with the gradients not yet reduced, at those two moments."""
    if request.shard not in ("zero2", "fsdp"):
        return 0, 0
    sharded = (each for each in units if each[1].replicas(request) > 1)
    sizes = {
        name: (
            sum(weights.stored_bytes for _, weights, _ in each) * request.is_sharded,
            sum(weights.trained_bytes for _, weights, _ in each),
        )
        for name, each in grouped(sharded, lambda unit: unit[0]).items()
    }
    root, of_root = sizes.pop("", (0, 0))
    block, of_block = max(sizes.values(), default=(0, 0))
    return root + 2 * block + of_root + of_block * (2 + request.has_master), root + block
