"""Attributes each call within an Inductor graph to a module, or else times the graph whole."""

import threading
import weakref
from typing import Any

import torch

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.compile.compiler import Compiler
from flopsx.capture.compile.graph.analysis import (
    COMPILED_AUTOGRAD,
    UNSEEN_FORWARD,
    GraphAnalysis,
    describe_error,
    may_be_captured,
)
from flopsx.capture.compile.graph.callers import find_modules
from flopsx.capture.compile.graph.marks import Marks
from flopsx.capture.compile.routes import Binding, make_route
from flopsx.capture.formulas import FAMILIES
from flopsx.capture.modules.sites import Site
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch
from flopsx.result.caveat import Kind
from flopsx.result.cost import PHASES

_PLAIN = "inductor::compiled_graph"
_FLEX = "inductor::compiled_graph_with_flex_attention"
_UNREAD = Kind(
    "compiled code",
    "A compiled graph is timed as a whole ({subject}). Its matrix products, convolutions and "
    "attention are counted under the compiled module; the bytes and the other arithmetic of its "
    "fused kernels are missing. Compile block by block to see blocks.",
)
_UNREAD_FLEX = Kind(
    "compiled flex_attention",
    "flex_attention was compiled into a graph that is timed as a whole, so its MACs are missing.",
)
_UNPLACED = Kind(
    "compiled modules",
    "The work of a compiled graph is counted under its caller, and not by module ({subject}). "
    "Compile block by block to see blocks, and profile whole steps.",
)
_AUTOGRAD = Kind(
    "compiled modules",
    "Compiled autograd makes one graph of the backward pass, with no record of the modules. That "
    "work, with any recomputation, counts as backward work outside any module.",
)
_LOST = Kind(
    "compiled modules",
    "Modules inside a compiled graph could not be found, such as {subject}, so their work counts "
    "as their caller's. Make them attributes of the model.",
)
OTHER_BACKEND = Kind(
    "compiled modules",
    "{subject} runs in compiled code, but no Inductor graph ran. With another backend, work is not "
    "split among the modules in compiled code: use the default backend, or compile block by block.",
)
# For one graph, the limit on forward calls that await their backward, and on sets of weights.
_REMEMBERED = 4096

# Each graph's analysis, or the reason that it has none, by id(). All profiles share these.
_analyses: dict[int, GraphAnalysis | str] = {}
_analyzing = threading.RLock()


class _Routes:
    """Cached scope mappings of one compiled graph."""

    def __init__(self) -> None:
        self.by_caller: dict[object, tuple[native.Route, Binding | None]] = {}
        self.by_node: dict[int, Binding | None] = {}  # by the number of a call's autograd node
        self.latest: Binding | None = None


class CompiledGraphs(Probe):
    def __init__(self, context: Context) -> None:
        graph = ("torch._inductor.output_code", "CompiledFxGraph")
        super().__init__(context, [Patch(*graph, "__call__", self._call)])
        self._sites, self._compiler = context.sites, context.probe(Compiler)
        self._routes: weakref.WeakKeyDictionary[GraphAnalysis, _Routes] = (
            weakref.WeakKeyDictionary()
        )
        self._marks = Marks()
        self.has_run = False

    def stop(self) -> None:
        super().stop()
        self._marks.undo()
        self._routes.clear()

    def contribute(self, draft: Draft) -> None:
        if self.has_run or draft.environment.device_type == "meta":  # which runs it eagerly
            return
        if compiled := next(filter(_is_compiled, list(self._sites.modules.values())), None):
            draft.caveats.append(OTHER_BACKEND(compiled.unwrapped().type))

    @only_callees_compiled
    def _call(self, call: Method, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        place, self.has_run = native.observed_place(), True
        # CUDA graphs are captured during warm-up, so follow them even in skipped steps.
        is_followed = (place or may_be_captured(graph)) and len(args) == 1 and not kwargs
        if is_followed and (found := self._route(graph, args[0], place)):
            return found[0].run(found[1], call, graph, args[0])
        if place is None:
            return call(graph, *args, **kwargs)
        token = self._enter_whole(graph)
        try:
            return call(graph, *args, **kwargs)
        finally:
            native.leave(token)

    @never_compiled
    def _route(
        self, graph: Any, inputs: Any, place: tuple[int, int] | None
    ) -> tuple[native.Route, native.ShareCosts] | None:
        try:
            analysis = _analyses.get(id(graph)) or self._analyze(graph, inputs)
            if isinstance(analysis, str):
                return None
            place = place or (0, PHASES.index("backward" if analysis.is_backward else "forward"))
            routes = self._routes.get(analysis)
            binding = None
            if analysis.forward and (forward := self._routes.get(analysis.forward)):
                number = torch._C._current_autograd_node()._sequence_nr()
                binding = forward.by_node.get(number, forward.latest)
            key: object = place, binding
            if (weights := analysis.first_and_last_weight) and not analysis.is_backward:
                key = place, id(inputs[weights[0]]), id(inputs[weights[1]])
            elif analysis.identifying_paths:
                key = place, *map(id, find_modules(analysis.identifying_paths).values())
            found = routes.by_caller.get(key) if routes else None
            if routes is None or found is None or (found[1] and found[1].is_stale()):
                routes, found = self._new_route(graph, analysis, binding, place, key)
            if analysis.has_backward:
                routes.latest = found[1]
                _remember(routes.by_node, torch._C._autograd._get_sequence_nr() - 1, found[1])
            return found[0], analysis.costs_for(inputs)
        except Exception as error:
            _keep(graph, describe_error(error))
            return None

    def _analyze(self, graph: Any, inputs: Any) -> GraphAnalysis | str:
        node = torch._C._current_autograd_node()
        with (
            self._compiler.excluding("mapping"),
            _analyzing,
            torch._C.DisableTorchFunctionSubclass(),
        ):
            return _analyses.get(id(graph)) or _keep(graph, GraphAnalysis(graph, inputs, node))

    def _new_route(
        self,
        graph: Any,
        analysis: GraphAnalysis,
        binding: Binding | None,
        place: tuple[int, int],
        key: object,
    ) -> tuple[_Routes, tuple[native.Route, Binding | None]]:
        with self._compiler.excluding("mapping"):
            if analysis not in self._routes:
                self._marks.apply(analysis.code, graph)
                self._expect_devices(graph)
                FAMILIES.update((c.name, c.family) for c in analysis.generated_calls if c.is_fused)
            if not analysis.is_backward:
                modules = find_modules(analysis.paths())
                binding = Binding(modules, analysis, self._sites)
                if lost := analysis.paths() - set(modules):
                    self.problems.add(_LOST(min(lost), len(lost)))
            elif binding is None:
                self.problems.add(_UNPLACED(UNSEEN_FORWARD))
            if analysis.problem == COMPILED_AUTOGRAD:
                self.problems.add(_AUTOGRAD())
            elif analysis.problem:
                self.problems.add(_UNPLACED(analysis.problem))
            if analysis.problem == UNSEEN_FORWARD:
                del _analyses[id(graph)]  # the next step will have both passes
            found = (
                make_route(self.context.recording, self._sites, analysis, binding, place),
                binding,
            )
            routes = self._routes.setdefault(analysis, _Routes())
            _remember(routes.by_caller, key, found)
            return routes, found

    def _expect_devices(self, graph: Any) -> None:
        for device_type in set(getattr(graph, "device_types", None) or ()) - {"cpu"}:
            self.context.recording.expect_device(device_type)

    @never_compiled
    def _enter_whole(self, graph: Any) -> int:
        why = _analyses.get(id(graph))
        self.problems.add(
            _UNREAD(why if isinstance(why, str) else "torch calls it with unexpected arguments")
        )
        has_flex = "flex_attention" in (getattr(graph, "inductor_post_grad_graph_str", None) or "")
        if has_flex:
            self.problems.add(_UNREAD_FLEX(_FLEX))
        self._expect_devices(graph)
        return native.enter_opaque(_FLEX if has_flex else _PLAIN, None)


def _is_compiled(site: Site) -> bool:
    has_method = getattr(site.module(), "_compiled_call_impl", None) is not None
    return (has_method or site.type == "OptimizedModule") and bool(site.unwrapped().children)


def _keep(graph: Any, analysis: GraphAnalysis | str) -> GraphAnalysis | str:
    if id(graph) not in _analyses:
        weakref.finalize(graph, _analyses.pop, id(graph), None).atexit = False
    _analyses[id(graph)] = analysis
    return analysis


def _remember(known: dict[Any, Any], key: object, value: object) -> None:
    if len(known) >= _REMEMBERED:
        for oldest in list(known)[: _REMEMBERED // 2]:
            known.pop(oldest, None)
    known[key] = value
