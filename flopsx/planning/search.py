"""Finds the layouts of a training job that fit a card, fastest first."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from flopsx.analysis.prediction.capacity import needed_by
from flopsx.analysis.prediction.op_times import UnknownPeakError
from flopsx.facade import Profile
from flopsx.hardware.cards import name_of
from flopsx.planning.estimates import Estimated, Estimator
from flopsx.planning.planner import with_predictions
from flopsx.planning.request import SHARDINGS, Request, check, options_between
from flopsx.planning.runner import Runner, as_user_error
from flopsx.planning.strategies.blocks import stacked_experts
from flopsx.result.grouping import grouped
from flopsx.result.parts.plan import Candidate, Search

Track = Callable[[Sequence[Any], str], Iterable[Any]]

_LARGEST_TP = 8  # a node's GPUs share the fast links that tensor parallelism needs
_SHORTEST_CONTEXT = 8192  # tokens on a GPU, below which context parallelism is not tried
_PLANNED_IN_FULL = 5
_MEMORY_MARGIN = 1.05  # an estimate of memory this far over the card's may still fit in a full plan


def search(
    runner: Runner, asked: Request, fixed: Collection[str], batch: int, peaks: str, track: Track
) -> Profile:
    """Returns the plan of the fastest layout, or of the smallest if none fits, with the list.

    The options that are named in `fixed` keep their values. `batch` is the global batch.
    """
    request = asked._replace(train=True, optimizer=asked.optimizer or "adamw")
    with as_user_error("searching"):
        estimator = Estimator(runner, request, peaks)
    if not (capacity := estimator.hardware.memory_bytes):
        raise ValueError("--search needs the card's memory: name a card, or add memory= to --peaks")
    layouts = _layouts(estimator, request, fixed, batch)
    found = _estimates(estimator, layouts, capacity * _MEMORY_MARGIN, track)
    figures = {job: (each.step.seconds, each.needed_bytes) for job, each in found.items()}
    near = sorted(
        (job for job in figures if figures[job][1] <= capacity * _MEMORY_MARGIN),
        key=figures.__getitem__,
    )
    plans: dict[Request, Profile] = {}

    def plan_in_full(job: Request) -> None:
        with as_user_error("counting on the meta device"):
            plans[job] = profile = with_predictions(runner.run(job), peaks)
        figures[job] = profile.analysis.predicted_seconds or 0.0, needed_by(profile) or 0

    def fitting() -> list[Request]:
        return sorted((job for job in near if figures[job][1] <= capacity), key=figures.__getitem__)

    for job in track(near[:_PLANNED_IN_FULL], "planning the fastest layouts"):
        plan_in_full(job)
    while (best := (fitting() or [min(figures, key=lambda job: figures[job][1])])[0]) not in plans:
        plan_in_full(best)
    listed = (Candidate(options_between(asked, job), *figures[job]) for job in fitting())
    result = Search(name_of(estimator.hardware), batch, len(layouts), tuple(listed))
    plan = plans[best].plan
    return replace(plans[best], plan=plan and replace(plan, search=result))


def _estimates(
    estimator: Estimator, layouts: Sequence[Request], most_bytes: float, track: Track
) -> dict[Request, Estimated]:
    """Goes through the micro-batches from the smallest, and drops a layout once it is too large."""
    found: dict[Request, Estimated] = {}
    refusals = []
    by_run = grouped(layouts, lambda job: (job.batch, job.tp, job.cp, job.ep, job.checkpoint))
    too_large: set[Request] = set()
    for run in track(sorted(by_run), f"estimating {len(layouts):,} layouts"):
        for job in by_run[run]:
            if (any_batch := job._replace(batch=1, accumulate=1)) in too_large:
                continue
            try:
                with as_user_error("searching"):
                    found[job] = estimator.estimate(job)
            except ValueError as error:
                if isinstance(error.__cause__, UnknownPeakError):
                    raise ValueError(f"--search needs a peak for {error.__cause__}") from None
                refusals.append(error)
                too_large.update(each._replace(batch=1, accumulate=1) for each in by_run[run])
                break
            if found[job].needed_bytes > most_bytes:
                too_large.add(any_batch)
    if not found:
        raise refusals[-1]
    return found


def _layouts(
    estimator: Estimator, request: Request, fixed: Collection[str], batch: int
) -> list[Request]:
    model, gpus = estimator.model, request.gpus
    experts = [len(next(each.parameters())) for each in stacked_experts(model)]
    can_pipeline = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    choices: dict[str, Sequence[Any]] = {
        "tp": _divisors(gpus, _LARGEST_TP),
        "pp": _divisors(gpus, len(estimator.outline.blocks) if can_pipeline else 1),
        "cp": _divisors(gpus, (request.seq or 0) // _SHORTEST_CONTEXT),
        "ep": [
            n for n in _divisors(gpus, min(experts, default=1)) if not any(e % n for e in experts)
        ],
        "shard": list(SHARDINGS),
        "checkpoint": [False, True],
        "batch": [2**power for power in range(batch.bit_length())],
    }
    choices |= {name: [getattr(request, name)] for name in choices if name in fixed}
    found, refusal = [], ValueError("--global-batch cannot be divided among the GPUs in any layout")
    for values in product(*choices.values()):
        job = request._replace(**dict(zip(choices, values, strict=True)))
        if gpus % (job.tp * job.pp * job.cp) or batch % (at_once := job.layout.dp * job.batch):
            continue
        job = job._replace(accumulate=batch // at_once)
        if "accumulate" in fixed and job.accumulate != request.accumulate:
            continue
        if "shard" not in fixed:
            # ZeRO-2 and FSDP would communicate for each of a pipeline's many micro-batches.
            if (job.layout.replicas == 1 and job.shard != "ddp") or (
                job.pp > 1 and job.layout.shards_gradients
            ):
                continue
            job = job._replace(shard=None if job.layout.replicas == 1 else job.shard)
        if job.tp == 1:
            job = job._replace(sequence_parallel=False) if job.sequence_parallel else job
        try:
            check(job)
        except ValueError as error:
            refusal = error
        else:
            found.append(job)
    if not found:
        raise refusal
    return found


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, max(1, min(number, most)) + 1) if number % each == 0]
