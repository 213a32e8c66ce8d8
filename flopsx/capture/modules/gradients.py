"""Finds the trainable parameters that get no gradient.

It follows autograd's accumulation nodes. `.grad` would not do: ZeRO clears it for used parameters,
and gradient accumulation leaves it set for unused ones.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.modules.contents import address_of, parameters_of
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.sharding import is_sharded
from flopsx.capture.modules.sites import Site
from flopsx.capture.modules.tree import Tree
from flopsx.capture.modules.uncalled import Activity, with_owners
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.capture.warning import as_message, warn
from flopsx.options import Options
from flopsx.result.caveat import Kind
from flopsx.result.parts.unused import (
    NEVER_RAN,
    NO_EFFECT,
    NO_USE,
    NOT_IN_LOSS,
    SOME_STEPS,
    UnusedParameter,
    describe_unused,
)

_SHARDED = Kind(
    "unchecked gradients", "Parameters that FSDP shards are not checked for missing gradients."
)
_ADVICE = (
    "DistributedDataParallel would fail on these in the next step, and ZeRO-2 may assert or hang. "
    "Fix the model so that they reach the loss, freeze them with requires_grad_(False), or allow "
    "them: find_unused_parameters=True for DDP, or zero_optimization.ignore_unused_parameters for "
    "ZeRO."
)


@dataclass(slots=True)
class _Watched:
    number: int
    address: int
    holders: dict[tuple[Site, str], None]  # several, if it is tied
    missed: int = 0
    module_ran: bool = False
    announced: bool = False


# For each parameter that a step missed, whether a module that holds it ran in that step.
_Misses = dict[int, bool]


class Gradients(Probe):
    def __init__(self, context: Context) -> None:
        self._policy = context.options.unused_parameters
        update = ("deepspeed.runtime.engine", "DeepSpeedEngine", "_take_model_step")
        super().__init__(context, [Patch(*update, self._update)] * (self._policy != "report"))
        self._has_strict_ddp = False
        self._recording = context.recording
        self._calls = context.probe(ModuleCalls)
        self._optimizer_steps = 0
        self._watched: list[_Watched] = []
        self._by_address: dict[int, _Watched] = {}
        self._models: dict[Site, int] = {}
        self._step_began = native.module_call_count()
        self._ran_earlier: _Misses = {}

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.unused_parameters != "ignore"

    def start(self) -> None:
        super().start()
        if self._policy != "report" and (self.context.clock.index == 0 or self._has_strict_ddp):
            self._calls.watch(self._on_model_call)

    def on_site(self, site: Site, module: nn.Module) -> None:
        model = self._model_of(site)
        for attribute, parameter in parameters_of(module).items():
            if parameter is None or not parameter.requires_grad:
                continue
            address = address_of(parameter)
            watched = self._by_address.get(address)
            if watched and (site, attribute) in watched.holders:
                continue
            if watched and self._is_trainable(watched):
                watched.holders[site, attribute] = None
            elif model is not None:
                number = self._recording.watch_parameter(address, model)
                watched = _Watched(number, address, {(site, attribute): None})
                self._watched.append(watched)
                self._by_address[address] = watched

    def on_step(self, index: int, was_observed: bool) -> None:
        if index == 0 and not self._has_strict_ddp:
            self._calls.unwatch(self._on_model_call)
        if was_observed:
            self._end_step()

    def before_stop(self) -> None:
        # The extension forgets which modules have run once it is unhooked.
        self._ran_earlier = self._misses()

    def contribute(self, draft: Draft) -> None:
        draft.fields["unused_parameters"] = self._describe(self._watched, draft.tree)
        if self.context.sites.has_sharded:
            draft.caveats.append(_SHARDED())

    def check_open_step(self) -> None:
        self._announce(self._misses())

    def _on_model_call(self, site: Site, *_: object) -> None:
        """Check for unused parameters before DDP raises its own error in this forward pass."""
        ddp = _strict_ddp(site)
        self._has_strict_ddp |= ddp is not None
        updates, self._optimizer_steps = self._optimizer_steps, self._recording.optimizer_steps()
        is_unmarked_step = self.context.clock.index == 0 and updates != self._optimizer_steps
        if is_unmarked_step or (ddp is not None and ddp.require_forward_param_sync):
            self._end_step()

    @only_callees_compiled
    def _update(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Check for unused parameters before DeepSpeed's update, in which ZeRO-2 asserts."""
        self._end_step()
        return method(*args, **kwargs)

    @never_compiled
    def _end_step(self) -> None:
        missed = self._recording.end_gradient_step()
        misses = self._with_activity(missed) if missed else {}
        self._step_began = native.module_call_count()
        self._ran_earlier = {}
        for number, ran in misses.items():
            self._watched[number].missed += 1
            self._watched[number].module_ran |= ran
        if misses:
            self._announce(misses)

    def _announce(self, misses: _Misses) -> None:
        """Raise an error or warn, as the policy says. A warning names each parameter only once."""
        missed = (self._watched[number] for number in misses)
        news = [each for each in missed if self._policy == "raise" or not each.announced]
        if self._policy == "report" or not news:
            return
        for each in news:
            each.announced = True
        named = (f"  {line}" for line in describe_unused(self._describe(news, self.context.tree())))
        lines = ["these trainable parameters got no gradient:", *named, _ADVICE]
        if self._policy == "raise":
            raise RuntimeError(as_message(*lines))
        warn(*lines)

    def _describe(self, watched: list[_Watched], tree: Tree) -> tuple[UnusedParameter, ...]:
        misses = self._misses()
        missed = [each for each in watched if each.missed or each.number in misses]
        if not missed:
            return ()
        names = tree.parameter_names()
        trained = {
            site
            for each in self._watched
            if self._recording.steps_used(each.number)
            for site, _ in each.holders
        }
        in_loss = with_owners(trained)
        activity = cache(lambda: Activity(self._recording, trained))
        found = []
        for each in missed:
            known = [names[holder] for holder in each.holders if holder in names]
            if known:
                position, name, size = min(known)
                used = self._recording.steps_used(each.number)
                holders = [_called_for(site) for site, _ in each.holders]
                if used:
                    reason = SOME_STEPS
                elif each.module_ran or misses.get(each.number):
                    reason = NOT_IN_LOSS if in_loss.isdisjoint(holders) else NO_EFFECT
                else:
                    reason = NEVER_RAN if all(map(activity().never_ran, holders)) else NO_USE
                steps = used + each.missed + (each.number in misses)
                found.append((position, UnusedParameter(name, size, reason, used, steps)))
        return tuple(parameter for _, parameter in sorted(found))

    def _misses(self) -> _Misses:
        return self._with_activity(self._recording.missed_parameters())

    def _with_activity(self, missed: list[int]) -> _Misses:
        return {
            number: self._ran_earlier.get(number) or self._ran(self._watched[number])
            for number in missed
            if number in self._ran_earlier or self._is_trainable(self._watched[number])
        }

    def _ran(self, watched: _Watched) -> bool:
        calls = (native.last_call_of(_called_for(site).id) for site, _ in watched.holders)
        return any(call > self._step_began for call in calls)

    @staticmethod
    def _is_trainable(watched: _Watched) -> bool:
        """Return False once the parameter has been frozen or replaced."""
        for site, attribute in watched.holders:
            module = site.module()
            parameter = None if module is None else parameters_of(module).get(attribute)
            if parameter is not None and address_of(parameter) == watched.address:
                return parameter.requires_grad
        return False

    def _model_of(self, site: Site) -> int | None:
        """Return the number of the site's model. FSDP's gradients go to other tensors: None."""
        while not is_sharded(site.module()):
            if site.owner is None:
                return self._models.setdefault(site, len(self._models))
            site = site.owner
        return None


def _strict_ddp(site: Site | None) -> DistributedDataParallel | None:
    """Return the model's DDP wrapper, if that wants every gradient in each backward pass."""
    while site is not None:
        if isinstance(module := site.module(), DistributedDataParallel):
            return None if module.find_unused_parameters or module.static_graph else module
        site = site.wrapped
    return None


def _called_for(site: Site) -> Site:
    """Return the module whose calls use these parameters: a ParameterList is never called."""
    while site.owner and isinstance(site.module(), nn.ParameterList | nn.ParameterDict):
        site = site.owner
    return site
