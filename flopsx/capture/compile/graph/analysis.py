"""Works out a compiled graph's modules and costs once, for as long as the graph lives."""

import functools
import weakref
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from flopsx.capture.compile.graph.arithmetic import has_block_mask
from flopsx.capture.compile.graph.callers import (
    compile_options,
    find_origin,
    is_in_compiled_autograd,
    is_optimizer_step,
)
from flopsx.capture.compile.graph.calls import Calls
from flopsx.capture.compile.graph.fused_ops import Costs, FusedOp, Share, main_family, shares_of
from flopsx.capture.compile.graph.fusion import Fusion, traffic_of_op
from flopsx.capture.compile.graph.listing import Listing, Owner, Stack, symbol_values
from flopsx.capture.compile.graph.marks import MarkedCode
from flopsx.capture.compile.graph.owners import Trace, module_calls
from flopsx.capture.compile.graph.retrace import holders_of, retrace
from flopsx.capture.compile.graph.settings import Settings, settings_of
from flopsx.capture.compile.graph.shapes import Sizes
from flopsx.capture.native import native
from flopsx.capture.probe.dynamo import never_compiled

_REMEMBERED_SIZES = 512
UNSEEN_FORWARD = "its forward pass was not observed, or was timed as a whole"
COMPILED_AUTOGRAD = "compiled autograd made it"

# Forward graphs, by the type of the autograd node that links them to their backward graph.
_forwards: "weakref.WeakKeyDictionary[type, GraphAnalysis]" = weakref.WeakKeyDictionary()


class Part(NamedTuple):
    owner: Owner
    dtype: str | None
    is_counted: bool
    slot: int  # the index of this part's cost in the result of GraphAnalysis.costs_at()


class GeneratedCall(NamedTuple):
    """One call of the generated code. A dispatcher op has `parts` only for CUDA graph replays."""

    owner: Owner
    name: str = ""
    is_fused: bool = False
    device: str = "cpu"
    parts: tuple[Part, ...] = ()
    family: str = ""  # "attention", "convolution", "product" or "fused"; empty unless `is_fused`
    has_block_mask: bool = False
    claims_ops: bool = False


class GraphAnalysis:
    """A graph's calls, owners and costs. Build it while the graph is being called.

    Building raises if the graph cannot be read, or fails `Fusion.check()`. If only the modules
    cannot be found, the analysis is still usable, and `problem` gives the reason.
    """

    def __init__(self, graph: Any, inputs: Any, node: object) -> None:
        """`node` is the autograd node that is running, if any."""
        self.is_backward = bool(graph.fx_kwargs.get("is_backward"))
        self.forward = _forwards.get(type(node)) if self.is_backward else None
        self.has_backward = False
        self.module_calls: Counter[Stack] = Counter()
        self.problem: str | None = None
        self._trace: Trace | None = None  # kept for the backward graph

        calls = Calls(graph.source_code)
        listing = Listing(graph.inductor_post_grad_graph_str)
        self.symbols = listing.symbols()
        sizes = self._sizes(symbol_values(self.symbols, inputs))
        try:
            if self.is_backward:
                self._align_backward(listing)
            else:
                settings = settings_of(graph.source_code, graph.device_types, compile_options())
                self._align_forward(listing, sizes, settings)
        except Exception as error:
            self.problem = f"finding its modules failed: {describe_error(error)}"
            self.module_calls, self._trace = Counter(), None

        # Equal models share a graph, and are told apart by their first and last weights.
        weights = [at for at, each in enumerate(inputs) if isinstance(each, nn.Parameter)]
        self.first_and_last_weight = (weights[0], weights[-1]) if weights else None
        # Without weights, the modules tell models apart. The caller's scope covers `self`.
        outermost = {stack[0] for stack in self.module_calls} if not weights else ()
        self.identifying_paths = [each for each in outermost if not each.startswith("L['self']")]

        self._slots: dict[FusedOp, int] = {}
        self.partitions = list(calls.partitions.values()) or [range(len(calls.all))]
        self.generated_calls = self._describe_calls(graph, listing, calls, sizes)
        self.code = MarkedCode(calls, graph.cache_key)
        self.costs_at = functools.lru_cache(_REMEMBERED_SIZES)(self._costs_at)
        self.costs_for(inputs)

    def costs_for(self, inputs: Any) -> native.ShareCosts:
        return self.costs_at(symbol_values(self.symbols, inputs))

    def paths(self) -> set[str]:
        return {stack[-1] for stack in self.module_calls}

    def _sizes(self, values: tuple[int, ...]) -> Sizes:
        return Sizes(dict(zip(self.symbols, values, strict=True)))

    def _costs_at(self, values: tuple[int, ...]) -> native.ShareCosts:
        costs = Costs(self._sizes(values))
        return native.ShareCosts([each for op in self._slots for each in costs.of(op)])

    def _align_forward(self, listing: Listing, sizes: Sizes, settings: Settings) -> None:
        if is_in_compiled_autograd():
            self.problem = COMPILED_AUTOGRAD
            return
        if (origin := find_origin()) is None:
            self.problem = "it was not called by torch.compile"
            return
        graph, args, node_type = origin
        if node_type:
            self.has_backward = True
            _forwards[node_type] = self
        self.module_calls = module_calls(graph)
        if not self.module_calls and not self.has_backward and is_optimizer_step(graph):
            for node in listing.nodes.values():
                node.owner = Owner((), "optimizer")
            return
        trace = Trace(
            retrace(graph, args, self.has_backward, settings), sizes, holders_of(graph, args)
        )
        self.module_calls.update(dict.fromkeys(trace.uncalled, 0))
        self._trace = trace if self.has_backward else None
        trace.align(listing, is_backward=False)

    def _align_backward(self, listing: Listing) -> None:
        if self.forward is None:
            self.problem = UNSEEN_FORWARD
        elif trace := self.forward._trace:
            self.forward._trace = None
            trace.align(listing, is_backward=True)

    def _describe_calls(
        self, graph: Any, listing: Listing, calls: Calls, sizes: Sizes
    ) -> list[GeneratedCall]:
        fusion, costs = Fusion(listing, calls, sizes), Costs(sizes)
        fusion.check()
        device = min(set(graph.device_types) - {"cpu", "meta"}, default="cpu")
        found: list[GeneratedCall] = []
        slots = 0
        # A call that matches no node prepares for the next call, and so gets that call's owner.
        owner = next((x.owner for x in reversed(listing.nodes.values()) if x.op), Owner())
        for call in reversed(calls.all):
            if node := fusion.node_of.get(call):
                owner = node.owner
            if is_fused := call.kind != "op":
                nodes, name = fusion.nodes_in[call], f"inductor::{call.name}"
                traffic, family = fusion.traffic(call), main_family(nodes)
            elif node and may_be_captured(graph):
                nodes, name = [node], f"{node.space}::{node.op}"
                traffic, family = traffic_of_op(node), ""
            else:
                found.append(GeneratedCall(owner))
                continue
            shares = [*shares_of(nodes, fusion.copies_in[call])] or [(owner, Share())]
            op = FusedOp(tuple(share for _, share in shares), tuple(traffic))
            if (first := self._slots.setdefault(op, slots)) == slots:
                slots += len(shares)
            parts = tuple(
                Part(its, share.dtype, call.kind != "opaque" and costs.is_counted(share), slot)
                for slot, (its, share) in enumerate(shares, first)
            )
            owner, where = parts[0].owner, "cpu" if call.name.startswith("cpp_") else device
            flags = any(map(has_block_mask, nodes)), call.claims_ops
            found.append(GeneratedCall(owner, name, is_fused, where, parts, family, *flags))
        return found[::-1]


@never_compiled
def may_be_captured(graph: Any) -> bool:
    """Whether Inductor captures the graph into CUDA graphs, as under mode="reduce-overhead"."""
    return bool(getattr(graph, "fx_kwargs", {}).get("cudagraphs"))


def describe_error(error: Exception) -> str:
    """Return the error in one line for a caveat. This package's LookupErrors need no type name."""
    first = str(error).strip().partition("\n")[0][:200]
    return first if type(error) is LookupError else f"{type(error).__name__}: {first}"
