"""Works out a compiled graph's modules and costs once, for as long as the graph lives."""

import functools
import weakref
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from flopsx.capture.compile.graph.callers import Origin, find_origin, is_in_optimizer
from flopsx.capture.compile.graph.calls import Calls
from flopsx.capture.compile.graph.fused_ops import Costs, FusedOp, Share, shares_of
from flopsx.capture.compile.graph.fusion import Fusion, traffic_of_op
from flopsx.capture.compile.graph.listing import Listing, Node, symbol_values
from flopsx.capture.compile.graph.marks import MarkedCode
from flopsx.capture.compile.graph.owners import IN_OPTIMIZER, Owner, Stack, Trace, module_calls
from flopsx.capture.compile.graph.retrace import nodes_of, retrace
from flopsx.capture.compile.graph.shapes import Sizes
from flopsx.capture.compile.graph.weights import holders_of
from flopsx.capture.compile.uncompiled import never_compiled
from flopsx.capture.native import native

_REMEMBERED_SIZES = 512
UNSEEN_FORWARD = "its forward pass was not observed"

# Forward plans, by the type of the autograd node that links them to their backward graph.
_forwards: "weakref.WeakKeyDictionary[type, Plan]" = weakref.WeakKeyDictionary()


class Part(NamedTuple):
    owner: Owner
    dtype: str | None
    is_counted: bool
    slot: int


class GeneratedCall(NamedTuple):
    """One call of the generated code. A dispatcher op has `parts` only for CUDA graph replays."""

    owner: Owner
    name: str = ""
    is_fused: bool = False
    device: str = "cpu"
    parts: tuple[Part, ...] = ()


class Plan:
    """A graph's calls, owners and costs. Build it while the graph is being called."""

    def __init__(self, graph: Any, inputs: Any, node: object) -> None:
        """`node` is the autograd node that is running, if any."""
        self.is_backward = bool(graph.fx_kwargs.get("is_backward"))
        self.forward = _forwards.get(type(node)) if self.is_backward else None
        self.trains = False
        self.module_calls: Counter[Stack] = Counter()
        self.problem: str | None = None
        self.trace: Trace | None = None

        calls = Calls(graph.source_code)
        listing = Listing(graph.inductor_post_grad_graph_str)
        # Equal models share a graph, and are told apart by their weights.
        weights = [at for at, each in enumerate(inputs) if isinstance(each, nn.Parameter)]
        self.weights = (weights[0], weights[-1]) if weights else None
        self.symbols = listing.symbols()
        sizes = self._sizes(symbol_values(self.symbols, inputs))
        owners, spelled_out = self._owners(listing, sizes)

        # Without weights, the modules tell models apart. The caller's scope covers `self`.
        outermost = {stack[0] for stack in self.module_calls} if not weights else ()
        self.telling = [each for each in outermost if not each.startswith("L['self']")]

        self._slots: dict[FusedOp, int] = {}
        device = min(set(graph.device_types) - {"cpu", "meta"}, default="cpu")
        self._may_replay = may_be_captured(graph)
        self.partitions = list(calls.partitions.values()) or [range(len(calls.all))]
        self.generated_calls = self._generated_calls(
            listing, calls, sizes, owners, spelled_out, device
        )
        self.code = MarkedCode(calls, graph.cache_key)
        self.costs_at = functools.lru_cache(_REMEMBERED_SIZES)(self._costs_at)
        self.costs_at(symbol_values(self.symbols, inputs))

    def paths(self) -> set[str]:
        return {stack[-1] for stack in self.module_calls}

    def _sizes(self, values: tuple[int, ...]) -> Sizes:
        return Sizes(dict(zip(self.symbols, values, strict=True)))

    def _costs_at(self, values: tuple[int, ...]) -> "native.ShareCosts":
        costs = Costs(self._sizes(values))
        return native.ShareCosts([each for kernel in self._slots for each in costs.of(kernel)])

    def _owners(self, listing: Listing, sizes: Sizes) -> tuple[dict[Node, Owner], set[Node]]:
        try:
            found = (
                self._in_backward(listing) if self.is_backward else self._in_forward(listing, sizes)
            )
        except Exception as error:
            self.problem = f"tracing it again raised {describe(error)}"
            self.module_calls, found = Counter(), None
        return found or (dict.fromkeys(listing.nodes.values(), Owner()), set())

    def _in_forward(
        self, listing: Listing, sizes: Sizes
    ) -> tuple[dict[Node, Owner], set[Node]] | None:
        origin = find_origin()
        if origin is None:
            self.problem = "it was not called by torch.compile"
            return None
        if origin.node_type:
            self.trains = True
            _forwards[origin.node_type] = self
        self.module_calls = module_calls(origin.graph)
        if not self.module_calls and not self.trains and _is_optimizers(origin):
            return dict.fromkeys(listing.nodes.values(), Owner((), "optimizer")), set()
        holders = holders_of(origin.graph, origin.args)
        trace = Trace(retrace(origin.graph, origin.args, self.trains), sizes, holders)
        self.module_calls.update(dict.fromkeys(trace.uncalled, 0))
        self.trace = trace if self.trains else None
        return trace.align(listing, is_backward=False)

    def _in_backward(self, listing: Listing) -> tuple[dict[Node, Owner], set[Node]] | None:
        if self.forward is None:
            self.problem = UNSEEN_FORWARD
        elif trace := self.forward.trace:
            self.forward.trace = None
            return trace.align(listing, is_backward=True)
        return None

    def _generated_calls(
        self,
        listing: Listing,
        calls: Calls,
        sizes: Sizes,
        owners: dict[Node, Owner],
        spelled_out: set[Node],
        device: str,
    ) -> list[GeneratedCall]:
        fusion, costs = Fusion(listing, calls, sizes), Costs(sizes)
        outputs = {each for each in listing.outputs if isinstance(each, Node)}
        generated_calls: list[GeneratedCall] = []
        slots = 0
        for call in reversed(calls.all):
            # A call that matches no node prepares for the next call, and so gets its owner.
            following = (
                generated_calls[-1].owner
                if generated_calls
                else next(reversed(owners.values()), Owner())
            )
            owner = owners[fusion.node_of[call]] if call in fusion.node_of else following
            is_fused, name = call.kind != "op", f"inductor::{call.name}"
            nodes, copies = fusion.nodes_in[call], fusion.copies_in[call]
            if is_fused:
                traffic = fusion.traffic(call)
            elif self._may_replay and (node := fusion.node_of.get(call)):
                nodes, name, traffic = [node], f"{node.space}::{node.op}", traffic_of_op(node)
            else:
                generated_calls.append(GeneratedCall(owner))
                continue
            shares = list(shares_of(nodes, copies, owners, spelled_out, outputs))
            shares = shares or [(owner, Share((), (), None))]
            kernel = FusedOp(tuple(share for _, share in shares), tuple(traffic))
            if (first := self._slots.setdefault(kernel, slots)) == slots:
                slots += len(shares)
            parts = tuple(
                Part(its, share.dtype, call.kind != "opaque" and costs.is_counted(share), slot)
                for slot, (its, share) in enumerate(shares, first)
            )
            where = "cpu" if call.name.startswith("cpp_") else device
            generated_calls.append(GeneratedCall(parts[0].owner, name, is_fused, where, parts))
        return generated_calls[::-1]


@never_compiled
def may_be_captured(graph: Any) -> bool:
    """Whether Inductor captures the graph into CUDA graphs, as under mode="reduce-overhead"."""
    return bool(getattr(graph, "fx_kwargs", {}).get("cudagraphs"))


def _is_optimizers(origin: Origin) -> bool:
    traces = (node.meta.get("stack_trace") or "" for node in nodes_of(origin.graph))
    return is_in_optimizer() or any(map(IN_OPTIMIZER.search, traces))


def describe(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0][:200]
    return first if type(error) is LookupError else f"{type(error).__name__}: {first}"
