"""Makes the profile of a planned job from one or more runs on the meta device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from flopsx.facade import Profile
from flopsx.planning.configs import ModelBuilder
from flopsx.planning.editing import node_at, with_nodes
from flopsx.planning.generation import generate
from flopsx.planning.job import PreparedModel
from flopsx.planning.known_values import needs_values
from flopsx.planning.memo import cached_meta_ops
from flopsx.planning.request import Request, describe
from flopsx.planning.stages import pipelined
from flopsx.planning.strategies.blocks import expert_parameters
from flopsx.planning.strategies.pipeline import Cut, check_stages, outline_of
from flopsx.planning.training import Step, run_step
from flopsx.profiler import Profiler
from flopsx.result.caveat import PLAIN, Caveat
from flopsx.result.node import SIZES, Node
from flopsx.result.parts.plan import Plan

_Result = TypeVar("_Result")


class Runner:
    def __init__(self, source: ModelBuilder) -> None:
        self.source = source
        self._reads_values = False

    def run(self, request: Request, with_counts: bool = True) -> Profile:
        """Profiles the request on the meta device. Without `with_counts`, only memory is right."""
        profile = self._run_retrying_with_values(
            request, None, lambda job: self._profile(job, with_counts)
        )
        is_changed = request.gpus > 1 or self.source.quantization(request)
        return self._with_whole_sizes(profile, request) if with_counts and is_changed else profile

    def step(self, request: Request, cut: Cut) -> Step:
        return self._run_retrying_with_values(request, cut, run_step)

    def _run_retrying_with_values(
        self, request: Request, cut: Cut | None, run: Callable[[PreparedModel], _Result]
    ) -> _Result:
        with cached_meta_ops():
            try:
                return run(PreparedModel(self.source, request, cut, self._reads_values))
            except (RuntimeError, NotImplementedError) as error:
                if self._reads_values or not needs_values(error):
                    raise
            self._reads_values = True
            return run(PreparedModel(self.source, request, cut, self._reads_values))

    def _profile(self, job: PreparedModel, with_counts: bool) -> Profile:
        request, model = job.request, job.model
        tensors = {key: each for key, each in job.inputs().items() if isinstance(each, Tensor)}
        seq = tensors["input_ids"].shape[1] * request.cp if "input_ids" in tensors else None
        dtype = str(job.dtype).removeprefix("torch.")
        plan = Plan(
            describe(request, dtype, seq, self.source.describe_weights(request)),
            request.batch,
            seq and seq * request.batch,
            request.gpus,
            request.new_tokens,
            layout=request.layout,
            is_flash=self.source.is_flash,
        )
        if request.new_tokens:
            profile = generate(job, plan, with_counts)
        elif request.pp > 1:
            check_stages(model, outline := outline_of(model), request.pp)
            whole = replace(run_step(job).profile, plan=plan)
            profile = pipelined(whole, job, outline, lambda cut: self.step(request, cut).profile)
        else:
            profile = replace(run_step(job).profile, plan=plan)
        shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in tensors.items())
        notes = [
            f"{request.name} was built from its config as {type(model).__name__}, "
            f"and given {shapes}.",
            *self.source.notes(request, tensors),
        ]
        caveats = (Caveat(PLAIN, None, None, note) for note in notes)
        return replace(profile, caveats=(*caveats, *profile.caveats))

    def _with_whole_sizes(self, profile: Profile, request: Request) -> Profile:
        """Gives each module the parameters of the whole model, beside those that the GPU stores."""
        job = PreparedModel(self.source, request._replace(gpus=1, tp=1, pp=1, ep=1, cp=1))
        with Profiler(job.model) as profiler:
            pass
        whole = profiler.result()
        modules = {None: job.model, **dict(job.model.named_modules())}
        local = _local_params(PreparedModel(self.source, request), profile)

        def sizes(node: Node, name: str | None) -> dict[str, Any]:
            if name not in modules:
                return {}
            known = node_at(whole, name)
            stored = (each.untyped_storage().nbytes() for each in modules[name].parameters())
            found = {size: getattr(known, size) for size in SIZES}
            return found | {"param_bytes": sum(stored), "local_params": local(name)}

        return with_nodes(profile, sizes)


def _local_params(job: PreparedModel, profile: Profile) -> Callable[[str | None], int]:
    """Counts what one GPU stores of a module. Above a pipeline's stages, that is the fullest's."""
    model, layout, plan = job.model, job.request.layout, profile.plan
    experts = expert_parameters(model)
    held: Sequence[str] = plan.stages[plan.fullest_stage].modules if plan and plan.stages else [""]
    fullest = {each for name in held for each in model.get_submodule(name).parameters()}

    def count(name: str | None) -> int:
        own = set(model.get_submodule(name or "").parameters())
        if not name or any(each.startswith(f"{name}.") for each in held):
            own &= fullest
        if not layout.shards_weights:
            return sum(each.numel() for each in own)
        return round(sum(each.numel() / layout.replicas_of(each in experts) for each in own))

    return count


@contextlib.contextmanager
def as_user_error(doing: str) -> Iterator[None]:
    """Turns any failure into a ValueError that says what failed, and why."""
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
        elif needs_values(error):
            reason = (
                f"the model cannot run there, since it reads the values of tensors ({reason}). "
                "It needs real values: give flopsx.measure() the model and inputs"
            )
        elif "BF16" in reason:
            reason += " Use --dtype bfloat16."
        raise ValueError(f"failed while {doing}: {reason}") from error
