"""The sentences on whether a job fits, its predicted speed, and how a real run compares."""

from collections.abc import Iterator
from itertools import groupby

from flopsx import units
from flopsx.analysis.prediction.capacity import capacity_of, needed_by
from flopsx.analysis.prediction.links import network_rate
from flopsx.analysis.prediction.step import Estimate
from flopsx.analysis.summary import Analyzed
from flopsx.hardware.cards import name_of
from flopsx.result.parts.memory import KINDS, Memory
from flopsx.result.parts.plan import Plan
from flopsx.units import describe_bytes


def answer(profile: Analyzed) -> list[str]:
    """Returns the first lines of a report from the meta device, and none for other profiles."""
    if profile.wall_seconds is not None or not (profile.plan or profile.analysis.peaks):
        return []
    job = [f"Plan: {profile.plan.job}."] if profile.plan else []
    return [
        *_search(profile.plan),
        *job,
        *_stages(profile.plan),
        *_memory(profile),
        *_sizing(profile),
        *_speed(profile),
    ]


def distance(profile: Analyzed) -> list[str]:
    """Returns a line that compares a real profile's step time with the predicted one."""
    prediction, seconds = profile.analysis.prediction, profile.analysis.usage.seconds
    if not (prediction and prediction.step.seconds and seconds):
        return []
    if warm_up := profile.warm_up:
        seconds -= warm_up.wall_seconds
    took = seconds / max(1, profile.steps)
    return [
        f"A step took {units.duration(took)}, {took / prediction.step.seconds:,.2f} × the "
        f"predicted {_with_range(prediction.step)}."
    ]


def assumptions(profile: Analyzed) -> list[str]:
    """Returns a remark on what the predicted times of a profile from the meta device assume."""
    prediction = profile.analysis.prediction
    if prediction is None or profile.wall_seconds is not None:
        return []
    model, hardware = prediction.model, prediction.model.hardware
    rates = "the rates that were measured for each kind and size of op"
    if not hardware.curves:
        traits = model.card.traits
        rates = (
            f"large products at up to {traits.product_share:.0%} of the peak, long attention at "
            f"{traits.attention_share:.0%}"
        )
    text = (
        f"Times are predicted, not measured. They assume no wait for data, {rates}, and "
        f"{units.duration(model.launch_seconds)} of the host's time an op."
    )
    largest = max((row.group_size or 2 for row in profile.collectives), default=0)
    if largest and hardware.link:
        text += f" A GPU can send {units.count(hardware.link)}B/s within its node"
        if max(largest, model.layout.gpus) > hardware.node_size:
            text += f", and a node {units.count(network_rate(hardware))}B/s to others"
        text += "."
    if model.layout.ep > 1:
        text += f" The busiest GPU's experts get {model.op_times.imbalance:.1f} × the mean tokens."
    if hardware.has_queue:
        text += " The low end needs CUDA graphs, and the high end has a slow host and no overlap."
    return [text]


def _search(plan: Plan | None) -> Iterator[str]:
    if not (plan and (search := plan.search)):
        return
    job = f"{plan.gpus:,} × {search.card} with a global batch of {search.global_batch:,}"
    if search.layouts:
        yield (
            f"{len(search.layouts):,} of {units.plural(search.tried, 'layout')} fit on {job}. "
            f"The fastest is {search.layouts[0].options or 'the given one'}."
        )
    else:
        yield f"None of {units.plural(search.tried, 'layout')} fits on {job}. This one is closest."


def _stages(plan: Plan | None) -> Iterator[str]:
    if plan and plan.stages:
        runs = [
            (blocks, len(list(each))) for blocks, each in groupby(n.blocks for n in plan.stages)
        ]
        counts = ", ".join(
            f"{blocks}" + f" ({times} times)" * (times > 1) for blocks, times in runs
        )
        yield f"Blocks in the stages: {counts}."


def _memory(profile: Analyzed) -> Iterator[str]:
    peaks, fits, needed = profile.analysis.peaks, profile.analysis.fits, needed_by(profile)
    capacity = capacity_of(profile)
    card = name_of(peaks) if peaks else None
    if not (profile.memory and needed):
        if capacity and fits is False:
            yield (
                f"Does not fit on {card}: the parameters alone take "
                f"{describe_bytes(profile.total.param_bytes or 0)} of its "
                f"{describe_bytes(capacity)}."
            )
        elif capacity:
            yield f"To see whether it fits on {card}, profile it with memory=True."
        return
    each = " on each GPU" if profile.plan and profile.plan.gpus > 1 else ""
    if profile.plan and profile.plan.stages:
        each += f" of stage {profile.plan.fullest_stage}, the fullest"
    verdict = f"Needs {describe_bytes(needed)}{each}"
    if capacity and fits is not None:
        verdict = (
            f"{'Fits' if fits else 'Does not fit'} on {card}: it needs {describe_bytes(needed)} "
            f"of {describe_bytes(capacity)}{each}"
        )
    room = describe_bytes(needed - profile.memory.peak_bytes)
    yield f"{verdict}. At the peak: {_kinds(profile.memory, profile.plan)}, {room} for the runtime."


def _kinds(memory: Memory, plan: Plan | None) -> str:
    held = {KINDS[kind]: memory.by_kind.get(kind, 0) for kind in KINDS}
    if plan and plan.cache_bytes:
        held["key-value cache"] = cache = min(plan.cache_bytes, held["activations"])
        held["activations"] -= cache
    shown = (name for name in held if held[name] * 1000 >= memory.peak_bytes)
    largest = sorted(shown, key=lambda name: -held[name])
    return ", ".join(f"{describe_bytes(held[name])} {name}" for name in largest)


def _sizing(profile: Analyzed) -> Iterator[str]:
    sizing = profile.plan and profile.plan.sizing
    if not sizing or sizing.memory_bytes != capacity_of(profile):
        return
    text = "No batch fits."
    if sizing.largest_batch:
        text = f"The largest batch that fits is {sizing.largest_batch:,}."
    if sizing.remedies:
        text += f" It would fit with {', or with '.join(sizing.remedies)}."
    elif not profile.analysis.fits:
        text += " No option makes it fit on such a card."
        if profile.total.backward.flops:
            text += " --search also tries layouts that split the model."
    yield text


def _speed(profile: Analyzed) -> Iterator[str]:
    analysis, plan = profile.analysis, profile.plan
    prediction = analysis.prediction
    if analysis.peaks is None:
        yield "Give --peaks a card's name to see whether it fits there, and how fast it would go."
        return
    if prediction is None:
        if analysis.unknown_peak:
            yield f"No time is predicted, since no peak is known for {analysis.unknown_peak}."
        return
    step, tokens = prediction.step, plan.tokens if plan else _a_step(profile.tokens, profile)
    samples = plan.batch if plan else _a_step(profile.samples, profile)
    parts = [f"{_with_range(step)} a step"]
    if prediction.prompt:
        parts = [f"{_with_range(prediction.prompt)} for the prompt"]
        if prediction.token and samples:
            parts.insert(0, f"{_with_range(prediction.token)} a token")
            parts.insert(
                1, f"{units.full_rate(samples / prediction.token.seconds)} tokens a second"
            )
            parts.append(f"{units.duration(step.seconds)} in all")
    elif (work := tokens or samples) and step.seconds:
        layout = prediction.model.layout
        work *= layout.accumulate * layout.dp / layout.gpus
        rate = (
            f"{units.full_rate(work / step.seconds)} {'tokens' if tokens else 'samples'} a second"
        )
        if plan and plan.gpus > 1:
            rate += f" on each GPU ({units.full_rate(plan.gpus * work / step.seconds)} in all)"
        parts.append(rate)
    if prediction.peak_seconds and step.seconds:
        parts.append(f"MFU {prediction.peak_seconds / step.seconds:.1%}")
    condition = ", if it did fit" if analysis.fits is False else ""
    text = f"Predicted on {name_of(analysis.peaks)}{condition}: {', '.join(parts)}."
    if analysis.is_lower_bound:
        text += " Some work could not be counted, so the time is too low."
    yield text


def _a_step(work: int | None, profile: Analyzed) -> float | None:
    return work and work / max(1, profile.steps)


def _with_range(estimate: Estimate) -> str:
    seconds, low, high = map(units.duration, estimate)
    return f"{seconds} ({low} to {high})"
