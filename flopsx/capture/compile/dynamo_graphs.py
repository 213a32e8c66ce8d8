"""Reports what Dynamo's tracing has taken out of a function: model calls, and declared costs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.compile.compiled_graphs import OTHER_BACKEND, CompiledGraphs
from flopsx.capture.compile.declared import Declaration, declarations_of, graph_names, traced_graphs
from flopsx.capture.compile.graph.analysis import describe_error
from flopsx.capture.compile.graph.callers import GRAPH_PREFIX, find_modules, is_in_module_call
from flopsx.capture.compile.graph.outermost import OutermostCall, outermost_calls
from flopsx.capture.compile.routes import is_in_backward
from flopsx.capture.device.accelerator import expect_accelerator
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Patch, followed_by
from flopsx.result.caveat import HIDDEN_WORK, Kind

_UNCOUNTED = Kind(
    HIDDEN_WORK,
    "The cost that a region declares in compiled code is missing: it depends on data, or the "
    "region is in a checkpoint, a branch or an autograd function. Use a custom op with a formula.",
)
_UNREPORTED = Kind(
    "compiled modules", "Calls of a model inside a compiled function were missed ({subject})."
)


class DynamoGraphs(Probe):
    """Wraps the globals through which compiled code calls its graphs, whatever the backend.

    A graph is wrapped only if it declares a cost, or calls a module while such calls are watched.
    """

    def __init__(self, context: Context) -> None:
        output = ("torch._dynamo.output_graph", "OutputGraph")
        patch = Patch(*output, "install_global_unsafe", followed_by(self._on_installed))
        super().__init__(context, [patch])
        self._calls = context.probe(ModuleCalls)
        self._wrapped: list[tuple[dict[str, Any], str]] = []
        self._traced_type: str | None = None  # of a module that a compiled function calls

    def start(self) -> None:
        super().start()
        for traced in traced_graphs():
            for name in filter(traced.globals.__contains__, graph_names(traced)):
                self._wrap(traced.globals, name, [], traced.declarations)

    def stop(self) -> None:
        super().stop()
        for namespace, name in self._wrapped:
            if isinstance(wrapper := namespace.get(name), functools.partial):
                namespace[name] = wrapper.args[0]
        self._wrapped = []

    def contribute(self, draft: Draft) -> None:
        if self._traced_type and not self.context.probe(CompiledGraphs).has_run:
            draft.caveats.append(OTHER_BACKEND(self._traced_type))

    def _on_installed(self, output: Any, name: str, *_: object) -> None:
        if not name.startswith(GRAPH_PREFIX) or output.export:
            return
        try:
            calls = outermost_calls(output.graph)
            if calls and not is_in_module_call():
                self._traced_type = calls[0].type
            calls = calls if self._calls.is_watched else []
            if (declarations := declarations_of(output)) or calls:
                self._wrap(output.global_scope, name, calls, declarations)
        except Exception as error:
            self.problems.add(_UNREPORTED(describe_error(error)))

    def _wrap(
        self,
        namespace: dict[str, Any],
        name: str,
        calls: list[OutermostCall],
        declarations: list[Declaration],
    ) -> None:
        self._wrapped.append((namespace, name))
        namespace[name] = functools.partial(self._call, namespace[name], calls, declarations)

    @only_callees_compiled
    def _call(
        self, graph: Any, calls: list[OutermostCall], declarations: list[Declaration], *given: Any
    ) -> Any:
        if calls:
            self._report(calls, given)
        if declarations and (place := native.observed_place()):
            self._declare(declarations, place)
        return graph(*given)

    @never_compiled
    def _report(self, calls: list[OutermostCall], given: tuple[Any, ...]) -> None:
        in_backward = torch._C._current_graph_task_id() != -1
        if not self._calls.is_watched or in_backward or is_in_module_call():
            return
        try:
            modules = find_modules([call.path for call in calls])
            found = [
                (call, site, call.arguments(given))
                for call in calls
                if call.path in modules and (site := self._calls.site_of(modules[call.path], 0)[0])
            ]
        except Exception as error:
            return self.problems.add(_UNREPORTED(describe_error(error)))
        for call, site, arguments in found:
            has_grad = torch.is_grad_enabled() if call.has_grad is None else call.has_grad
            with torch.set_grad_enabled(has_grad):
                self._calls.on_outermost(site, *arguments)

    @never_compiled
    def _declare(self, declarations: list[Declaration], place: tuple[int, int]) -> None:
        recording = self.context.recording
        expect_accelerator(recording)
        modules = find_modules({path for each in declarations for path in each.stack})
        enter = recording.enter_recompute if is_in_backward(place[1]) else recording.enter_on_behalf
        for declaration in declarations:
            try:
                name, cost = declaration.read()
                scope = self._scope_of(declaration, modules, place[0])
            except Exception:  # evaluating the user's attributes can raise anything
                self.problems.add(_UNCOUNTED())
                continue
            token = enter(scope)
            native.leave(native.enter_opaque(f"region::{name}", cost))
            native.leave(token)

    def _scope_of(
        self, declaration: Declaration, modules: Mapping[str, nn.Module], scope: int
    ) -> int:
        route, site = native.Route(self.context.recording, 0, scope), 0
        for path in filter(modules.__contains__, declaration.stack):
            site = self.context.sites.of_module(modules[path], site).id
            scope = route.scope(scope, site, True)
        return scope
