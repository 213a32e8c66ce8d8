"""Plans a job: one run on the meta device, judged against a card, and a search for what fits."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from flopsx.analysis.prediction.capacity import capacity_of
from flopsx.calibrate.calibration import default_device
from flopsx.facade import Profile
from flopsx.planning import configs
from flopsx.planning.generation import generate
from flopsx.planning.memo import cached_meta_ops
from flopsx.planning.request import Request, describe
from flopsx.planning.sizing import Sizer
from flopsx.planning.training import run_step
from flopsx.result.caveat import PLAIN, Caveat
from flopsx.result.parts.plan import Plan


def plan(request: Request, peaks: str | None, stage: configs.Stage) -> Profile:
    """Plans a job. `stage` is entered around each slow part, and failures raise ValueError."""
    if peaks == "measure":
        request = request._replace(on_cpu=default_device().type == "cpu")

    @contextlib.contextmanager
    def explained(doing: str) -> Iterator[None]:
        with stage(doing), _explained(doing):
            yield

    runner = Runner(configs.source_of(request, explained))
    with explained("counting on the meta device"):
        profile = runner.run(request)
    if peaks is None:
        return profile
    with stage("measuring this machine") if peaks == "measure" else contextlib.nullcontext():
        profile = profile.with_peaks(peaks)
    if profile.analysis.prediction:  # the report then explains the times itself
        caveats = tuple(each for each in profile.caveats if each.kind != "meta device")
        profile = replace(profile, caveats=caveats)
    capacity, job = capacity_of(profile), profile.plan
    if capacity is None or job is None:
        return profile

    def run(changed: Request) -> Profile:
        with _explained(f"trying a batch of {changed.batch:,}"):
            return profile if changed == request else runner.run(changed, counted=False)

    with stage("searching for what fits"):
        sizing = Sizer(run, capacity).size(request, job.tokens and job.tokens // job.batch)
    return replace(profile, plan=replace(job, sizing=sizing))


class Runner:
    def __init__(self, source: configs.Source) -> None:
        self._source = source
        self._is_unfused = False

    def run(self, request: Request, counted: bool = True) -> Profile:
        model = self._source.build(request)
        try:
            return self._run(model, request, counted)
        except RuntimeError as error:
            can_unfuse = hasattr(model, "set_attn_implementation") and not self._is_unfused
            if not (can_unfuse and _needs_values(error)):
                raise
        # For fused attention, Transformers reads a padding mask to see whether it can be dropped.
        self._is_unfused = True
        return self.run(request, counted)

    def _run(self, model: Any, request: Request, counted: bool) -> Profile:
        if self._is_unfused:
            model.set_attn_implementation("eager")

        def make_inputs() -> dict[str, Any]:
            with torch.device("meta"):
                return self._source.inputs(model, request)

        tensors = {k: v for k, v in make_inputs().items() if isinstance(v, torch.Tensor)}
        seq = tensors["input_ids"].shape[1] if "input_ids" in tensors else None
        dtype = str(next(model.parameters(), torch.empty(0)).dtype).removeprefix("torch.")
        description, tokens = describe(request, dtype, seq), seq and seq * request.batch
        job = Plan(description, request.batch, tokens, request.gpus, request.new_tokens)
        with self._source.running(request), cached_meta_ops():
            if request.new_tokens:
                profile, prefill, decode, cache = generate(model, make_inputs, request, counted)
                job = replace(job, prefill_ops=prefill, decode_ops=decode, cache_bytes=cache)
            else:
                profile = run_step(model, make_inputs, request)
        shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in tensors.items())
        notes = [
            f"{request.name} was built from its config as {type(model).__name__}, "
            f"and given {shapes}.",
            *self._source.notes(request, tensors),
        ]
        if self._is_unfused:
            notes.append("Attention ran unfused, which gives the same MACs and more bytes.")
        caveats = (Caveat(PLAIN, None, None, note) for note in notes)
        return replace(profile, caveats=(*caveats, *profile.caveats), plan=job)


def _needs_values(error: Exception) -> bool:
    return any(words in str(error).lower() for words in ("meta tensor", "data-independent"))


@contextlib.contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = str(error).partition("Exception raised from")[0]  # a C++ stack follows
        reason = " ".join(message.split()) or type(error).__name__
        if reason.startswith("--"):
            raise ValueError(reason) from error
        if "no fake impl or Meta kernel" in reason:
            reason = (
                f"the model cannot run there, since {reason.partition(': ')[0]} has no meta "
                "kernel. It needs real values: give flopsx.measure() the model and inputs"
            )
        elif _needs_values(error):
            reason = (
                f"the model cannot run there, since it reads the values of tensors ({reason}). "
                "It needs real values: give flopsx.measure() the model and inputs"
            )
        elif "BF16" in reason:
            reason += " Use --dtype bfloat16."
        raise ValueError(f"failed while {doing}: {reason}") from error
