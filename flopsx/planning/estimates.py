"""Estimates a layout's time and memory from short runs, which keep one block of each kind.

A full plan takes a second or more. The layouts of a search differ mostly in how they divide the
same blocks among stages and replicas, so they can share those runs.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from flopsx.analysis.prediction.capacity import needed_bytes
from flopsx.analysis.prediction.step import Estimate, PhaseTimes, StepModel, summed
from flopsx.analysis.roofline import Roofline
from flopsx.facade import Profile
from flopsx.hardware.cards import override
from flopsx.planning.editing import activation_bytes, peak_bytes
from flopsx.planning.request import Request
from flopsx.planning.runner import Runner
from flopsx.planning.stages import hidden_bytes, transfers
from flopsx.planning.strategies.blocks import text_config
from flopsx.planning.strategies.data_parallel import (
    Weights,
    collectives_of,
    model_state_bytes,
    weights_of,
)
from flopsx.planning.strategies.pipeline import Cut, check_stages, cuts_of, outline_of
from flopsx.planning.strategies.traffic import collective
from flopsx.planning.training import Step
from flopsx.result.grouping import grouped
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
    phase_times: Sequence[PhaseTimes]
    macs: int
    saved_bytes: int
    weights: Sequence[Weights]


class _Parts(NamedTuple):
    """`temporary_bytes` is what a stage needs beyond its activations, without and with the loss."""

    before: _Part
    blocks: Sequence[_Part]
    after: _Part
    outside: Sequence[Weights]  # those before and after the blocks, with a tied weight once
    temporary_bytes: tuple[float, float]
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
        dtype = f"{request.weight_dtype}-master" if request.has_master else request.dtype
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
        sync_and_update = cache(
            lambda name, weights: self._sync_and_update(name, weights, parts, request, model)
        )
        stages, peaks = [], []
        for cut in cuts:
            blocks = grouped(cut.blocks, self._firsts.__getitem__)
            held = [(parts.blocks[first], len(each)) for first, each in blocks.items()]
            units = [(part.name, each, count) for part, count in held for each in part.weights]
            ends = [parts.before] * cut.is_first + [parts.after] * cut.is_last
            outside = parts.outside if len(ends) == 2 else [w for n in ends for w in n.weights]
            units += [("", each, 1) for each in outside]
            held += [(each, 1) for each in ends]
            work = [(part.phase_times, count * request.accumulate) for part, count in held]
            work += [(sync_and_update(name, weights), count) for name, weights, count in units]
            work.append((model.phase_times((), _between_stages(cut, parts, request)), 1))
            stages.append(summed(work))
            kept = cut.in_flight * sum(count * part.saved_bytes for part, count in held)
            peaks.append(
                _stage_peak_bytes(units, kept, parts.temporary_bytes[: 1 + cut.is_last], request)
            )
        peak = int(max(peaks))
        return Estimated(model.step(stages), peak, needed_bytes(peak, request.gpus > 1))

    def _kind_of(self, number: int) -> Hashable:
        block = self.model.get_submodule(self.outline.blocks[number])
        config = text_config(getattr(self.model, "config", None))
        kinds = getattr(config, "layer_types", None)
        return kinds and kinds[number], *(each.shape for each in block.parameters())

    @staticmethod
    def _sync_and_update(
        name: str, weights: Weights, parts: _Parts, request: Request, model: StepModel
    ) -> list[PhaseTimes]:
        """Returns what data parallelism and the optimizer do for a unit's weights in a step."""
        *passes, update = model.phase_times((), collectives_of(name, weights, request))
        shards = weights.replicas(request) if request.layout.shards_optimizer else 1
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

        def part(owners: Sequence[str], saved_bytes: int, weights: Sequence[Weights]) -> _Part:
            own = [op for name in owners for op in ops.get(name, ())]
            phase_times = model.phase_times(own, (n for name in owners for n in rows.get(name, ())))
            macs = sum(op.macs or 0 for op in own if op.phase == "forward")
            return _Part(
                owners[0], summed([(phase_times, 1 / _PASSES)]), macs, saved_bytes, weights
            )

        def weights(modules: Sequence[str]) -> list[Weights]:
            found = (p for n in modules for p in units[""].module.get_submodule(n).parameters())
            return [weights_of(list(found), False)]

        blocks = {
            number: part([name], activation_bytes(profile, name), units[name].weights)
            for number, name in zip(kept, names, strict=True)
        }
        in_blocks = sum(each.saved_bytes for each in blocks.values())
        before = activation_bytes(first.profile) - in_blocks
        trained = sum(each.trained for unit in whole.units for each in unit.weights)
        updates = (op for op in ops.get("optimizer", ()) if op.family != "copy")
        return _Parts(
            part(outline.before or ["?"], before, weights(outline.before)),
            [blocks[number] for number in self._firsts],
            part([""], activation_bytes(profile) - in_blocks - before, weights(outline.after)),
            units[""].weights,
            (_temporary_bytes(first, request), _temporary_bytes(whole, request)),
            hidden_bytes(profile[names[0]], next(units[""].module.parameters()).itemsize),
            model.phase_times(updates, ())[-1].device / max(1, trained),
            profile,
        )


def _model_for(profile: Profile, request: Request) -> StepModel:
    assert profile.plan is not None
    return StepModel(Roofline(profile), True, replace(profile.plan, layout=request.layout))


def _temporary_bytes(run: Step, request: Request) -> float:
    model_state = sum(
        model_state_bytes(each, request) for unit in run.units for each in unit.weights
    )
    return peak_bytes(run.profile) - model_state - activation_bytes(run.profile)


def _between_stages(cut: Cut, parts: _Parts, request: Request) -> Iterator[Collective]:
    yield from transfers(cut, "", parts.hidden_bytes, request)
    ends = (*parts.before.weights, *parts.after.weights)
    tied = sum(n.gradient_bytes(request) for n in ends)
    tied -= sum(n.gradient_bytes(request) for n in parts.outside)
    if tied > 0 and cut.is_first != cut.is_last:
        yield collective("all_reduce", "", "optimizer", "pipeline", 2, tied)


def _stage_peak_bytes(
    units: Sequence[_Counted], kept: int, temporaries: Sequence[float], request: Request
) -> float:
    """The peak lies at the start of the first block, in a block's backward pass, or in the loss.

    Only a stage with the loss has a second item in `temporaries`.
    """
    model_state = sum(count * model_state_bytes(weights, request) for _, weights, count in units)
    if request.accumulate == 1 and not request.layout.shards_optimizer and not request.has_master:
        # The gradients then appear only as the activations are freed.
        kept = max(0, kept - sum(count * weights.trained_bytes for _, weights, count in units))
    at_start, *buffers = _buffer_bytes(units, request)
    later = max(a + b for a, b in zip(temporaries, buffers, strict=False))
    return model_state + max(at_start, kept + later)


def _buffer_bytes(units: Sequence[_Counted], request: Request) -> tuple[int, int, int]:
    """Returns gathered weights and unreduced gradients at first, in backward and in the loss."""
    if not request.layout.shards_gradients:
        return 0, 0, 0
    sharded = (each for each in units if each[1].replicas(request) > 1)
    sizes = {
        name: (
            sum(weights.stored_bytes for _, weights, _ in each) * request.layout.shards_weights,
            sum(weights.trained_bytes for _, weights, _ in each),
        )
        for name, each in grouped(sharded, lambda unit: unit[0]).items()
    }
    root, of_root = sizes.pop("", (0, 0))
    block, of_block = max(sizes.values(), default=(0, 0))
    in_backward = root + 2 * block + of_root + of_block * (2 + request.has_master)
    return 2 * root + block, in_backward, root + block
