"""Finds memory problems: running out, growth, and ways to lower the peak."""

import re
from collections.abc import Iterator
from itertools import takewhile

from flopsx.analysis.findings.finding import Finding
from flopsx.result.node import Node
from flopsx.result.op import Op
from flopsx.result.parts.memory import Memory, OutOfMemory, describe_kinds
from flopsx.result.profile import ProfileData
from flopsx.units import block_pattern, describe_bytes, where

# A finding is reported only if it concerns at least this share of the peak.
_LEAST_SAVING = 0.15
_LEAST_LOGITS = 0.1
_LEAST_STATE = 0.3
_LEAST_GROWTH = 0.01  # over all steps
# In bytes a step. Slower growth is a few kept scalars, and faster growth matters in any long run.
_SLOW_GROWTH, _FAST_GROWTH = 64, 10_000


def memory_findings(profile: ProfileData, wall: float | None) -> Iterator[Finding]:
    if (memory := profile.memory) is None:
        return
    if failure := memory.out_of_memory:
        yield Finding("out of memory", 1.0, _failure(failure), failure.module)
    if memory.peak_bytes:
        yield from _growth(memory)
        yield from _checkpoints(profile, memory, wall)
        yield from _logits(profile, memory)
        yield from _optimizer_state(memory)


def describe_request(failure: OutOfMemory) -> str:
    size = failure.requested_bytes
    text = "Out of memory"
    text += f" on {failure.device}" if failure.device else ""
    text += "" if failure.rank is None else f" of rank {failure.rank}"
    text += f": {'more' if size is None else describe_bytes(size)} was asked for"
    if failure.phase or failure.module is not None:
        text += f" {where(failure.module)}"
    return text + (f" ({failure.phase})." if failure.phase else ".")


def _failure(failure: OutOfMemory) -> str:
    text = describe_request(failure)
    if held := sum(failure.by_kind.values()):
        holders = (f"{describe_bytes(size)} {where(name)}" for name, size in failure.holders)
        text += f" {describe_bytes(held)} was held: {describe_kinds(failure.by_kind)}."
        text += f" Largest holders: {', '.join(holders)}."
    return text


def _growth(memory: Memory) -> Iterator[Finding]:
    if not (growth := memory.growth) or not growth.steps:
        return
    is_notable = growth.bytes >= _LEAST_GROWTH * memory.peak_bytes
    if growth.bytes / growth.steps >= (_SLOW_GROWTH if is_notable else _FAST_GROWTH):
        source = ""
        if growth.module_bytes:
            source = (
                f", and {describe_bytes(growth.module_bytes / growth.steps)} of that is allocated "
                f"{where(growth.module)}"
            )
        yield Finding(
            "growth",
            min(1.0, growth.bytes / memory.peak_bytes),
            f"Memory grows by {describe_bytes(growth.bytes / growth.steps)} a step{source}. "
            "Unless that is a cache, look for outputs or losses that are kept in a list.",
            growth.module,
        )


def _stacks(node: Node) -> dict[str | None, list[Node]]:
    """Groups, by name pattern, the outermost numbered blocks that could still be checkpointed."""
    stacks: dict[str | None, list[Node]] = {}
    pending = list(reversed(node.children))
    while pending:
        node = pending.pop()
        is_block = node.name.rpartition(".")[2].isdigit() and node.children and node.calls
        if not is_block:
            pending += reversed(node.children)
        elif not any(each.recompute.flops for each in _layers(node)):
            stacks.setdefault(block_pattern(node.name), []).append(node)
    return stacks


def _layers(block: Node) -> Iterator[Node]:
    """Yields a block's leaves with weights. Others, such as fused attention, always recompute."""
    return (each for each in block.descendants() if each.params and not each.children)


def _kept(block: Node) -> int:
    return block.memory.activation_bytes if block.memory else 0


def _gradients(node: Node) -> int:
    return node.memory.gradient_bytes if node.memory else 0


def _lowest_peak(blocks: list[Node], total: Node, memory: Memory) -> int:
    """Returns a lower bound for the peak if the blocks were checkpointed."""
    held = memory.by_kind
    lasting = sum(held.get(kind, 0) for kind in ("parameters", "buffers", "optimizer", "before"))
    # The block in which the peak lies has recomputed its activations by then.
    others = (each for each in blocks if not f"{memory.peak_module}.".startswith(f"{each.name}."))
    at_the_peak = memory.peak_bytes - min(sum(map(_kept, others)), held.get("activations", 0))
    earlier = takewhile(lambda each: each is not blocks[0], total.descendants())
    below = [each for each in earlier if not each.children]
    # While a block is recomputed, earlier blocks hold activations, and later ones hold gradients.
    base = lasting + sum(map(_kept, below))
    above, in_backward = _gradients(total) - sum(map(_gradients, below)), []
    for block in blocks:
        above -= _gradients(block)
        in_backward.append(base + _kept(block) + max(0, above))
    after_backward = lasting + _gradients(total)
    return max(at_the_peak, *in_backward, after_backward, memory.optimizer_peak_bytes or 0)


def _checkpoints(profile: ProfileData, memory: Memory, wall: float | None) -> Iterator[Finding]:
    stacks = _stacks(profile.total)
    pattern = max(stacks, key=lambda each: sum(map(_kept, stacks[each])), default=None)
    if len(blocks := stacks.get(pattern, [])) < 2:
        return
    saved = memory.peak_bytes - _lowest_peak(blocks, profile.total, memory)
    if saved < _LEAST_SAVING * memory.peak_bytes:
        return
    if wall:
        seconds = sum(block.forward.seconds or 0.0 for block in blocks)
        price = f"{seconds / wall:.0%} more time"
    else:
        macs = sum(block.forward.macs or 0 for block in blocks)
        price = f"{macs / (profile.total.all_phases.macs or 1):.0%} more MACs"
    share, kept = saved / memory.peak_bytes, describe_bytes(sum(map(_kept, blocks)))
    named = f"{blocks[0].type} blocks" if pattern == "*" else f"blocks {pattern}"
    yield Finding(
        "checkpoint",
        share,
        f"The {len(blocks)} {named} keep {kept} of activations. Checkpointing them would "
        f"save up to {describe_bytes(saved)}, {share:.0%} of the peak, for about {price}.",
        pattern,
    )


def _widened_bytes(op: Op) -> int:
    """Returns the result's size for a matmul like a language model's head, and else 0."""
    if op.name not in ("aten::mm", "aten::addmm") or op.phase != "forward":
        return 0
    if not op.shapes or [len(shape) for shape in op.shapes[-2:]] != [2, 2]:
        return 0
    (rows, inner), (_, columns) = op.shapes[-2:]
    bits = re.search(r"\d+", op.dtype or "")
    if not bits or columns <= 4 * inner or _is_in_block(op.module):
        return 0
    return rows * columns * int(bits[0]) // 8


def _is_in_block(module: str | None) -> bool:
    parent = (module or "").rpartition(".")[0]
    return bool(parent) and block_pattern(module) != module


def _holds_logits(profile: ProfileData, memory: Memory, head: Op) -> bool:
    """Whether the logits are alive at the peak, so that smaller logits would lower it."""
    size = _widened_bytes(head)
    if memory.peak_phase != "optimizer" and not _is_in_block(memory.peak_module):
        return sum(memory.by_kind.get(kind, 0) for kind in ("activations", "temporaries")) >= size
    node = next((each for each in profile.modules if each.name == head.module), None)
    own = node.memory if node else None
    return own is not None and min(own.activation_bytes, own.at_peak_bytes) >= size


def _logits(profile: ProfileData, memory: Memory) -> Iterator[Finding]:
    head = max(profile.ops, key=_widened_bytes, default=None)
    share = _widened_bytes(head) / memory.peak_bytes if head else 0.0
    if head and share >= _LEAST_LOGITS and _holds_logits(profile, memory, head):
        advice = "Compute them only for the positions that are needed."
        if profile.total.backward.macs:
            advice = "A loss holds several copies: compute it in chunks, or fuse it with the head."
        text = (
            f"One copy of the logits {where(head.module)} takes "
            f"{describe_bytes(_widened_bytes(head))}, {share:.0%} of the peak. {advice}"
        )
        yield Finding("logits", share, text, head.module, head.name, head.shapes)


def _optimizer_state(memory: Memory) -> Iterator[Finding]:
    state = memory.by_kind.get("optimizer", 0)
    if (share := state / memory.peak_bytes) >= _LEAST_STATE:
        yield Finding(
            "optimizer state",
            share,
            f"Optimizer state takes {describe_bytes(state)}, {share:.0%} of the peak. Shard it "
            "(FSDP or ZeRO), keep it in fewer bits, or train fewer parameters.",
        )
