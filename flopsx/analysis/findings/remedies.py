"""Chooses the advice for a slow op, from its name, family and shapes."""

from collections.abc import Sequence

from flopsx.analysis.findings.evidence import Evidence
from flopsx.analysis.op_groups import matrix_sizes, seconds_of, slowest, slowest_first
from flopsx.analysis.prediction.benchmarks import benchmark_of
from flopsx.result.op import Op
from flopsx.units import join_words

NOT_COMPILED = ("RNN", "GRU", "LSTM")  # torch.compile does not compile these modules

_LOSS = (
    "A loss over many classes passes over the logits several times: fuse it with the head, or "
    "compute it only where there are labels."
)
_JOINING = (
    "Each call copies all its inputs: join once, or write into a tensor that is allocated "
    "beforehand, as a static cache does."
)
_SLICES = (
    "The backward of each slice fills a whole tensor: use split() or unbind() in place of many "
    "slices."
)
_MASK = "This builds an attention mask in every call: pass is_causal=True, or build the mask once."
_EMBEDDING = "aten::embedding_dense_backward"
_SUMS = ("aten::add", "aten::add_")
_TIED = (
    "The table is shared with another layer, so it gets a whole gradient from each. That cost does "
    "not grow with the batch: use a larger one."
)
# The keys are op names and op families. A name takes precedence.
_REMEDIES = {
    _EMBEDDING: "{it} writes a gradient for the whole table: use "
    "sparse=True with an optimizer that takes it, or freeze the table.",
    **dict.fromkeys(("aten::_log_softmax", "aten::_log_softmax_backward_data"), _LOSS),
    **dict.fromkeys(("aten::nll_loss_forward", "aten::nll_loss_backward"), _LOSS),
    **dict.fromkeys(("aten::cat", "aten::stack"), _JOINING),
    "declared": "{it} is the cost that this region declares: tune that kernel, or call it less.",
    "fused": "{it} is a fused kernel already: give it less data, or a narrower dtype.",
    "custom": "{it} is a custom op: tune its kernel, or call it less often.",
    "dropout": "Dropout draws a mask for each call: use it in fewer places, or set p=0.",
    "random": "Draw fewer random numbers, or reuse them.",
    "copy": "These are copies: look for contiguous(), repeat(), reshape() after a transpose, and "
    "changes of dtype or device.",
    "fill": "{it} fills whole tensors: allocate them once, and reuse them.",
    "aten::topk": "Take the top elements of fewer candidates, or less often.",
    **dict.fromkeys(("aten::slice_backward", "aten::select_backward"), _SLICES),
    "sort": "Sort less: fewer elements, or topk() with a small k.",
    "linalg": "Factorize less often or smaller matrices, or reuse the result.",
    "indexing": "{it} reads or writes scattered places: move whole rows, and use slices where the "
    "indices are regular.",
    "resampling": "If the model is not in channels_last, try that, or else a lower resolution.",
}
# An op's advice stands for a whole group of ops only if the op has this share of their time.
_LEAST_MAIN = 0.3
# Matrix units take operands whose rows are multiples of 16 bytes.
_ALIGNMENT = {"tf32": 4, "float16": 8, "bfloat16": 8, "float8": 16, "int8": 16}
_TILE = 64
_TRIANGLES = ("aten::triu", "aten::tril")


def for_small_calls(evidence: Evidence) -> str:
    ways = ["larger batches"]
    if not evidence.is_compiled:
        ways.append("torch.compile" + " with a static cache" * bool(evidence.profile.generation))
    ways += ["CUDA graphs"] * (evidence.profile.environment.device_type == "cuda")
    return f"Use {join_words(ways, 'or')}{', or fewer ops' * (len(ways) == 1)}."


def for_other_ops(evidence: Evidence, ops: Sequence[Op]) -> str:
    """Returns the advice for slow ops without MACs."""
    if evidence.type_of(ops) in NOT_COMPILED:
        return "A recurrent layer runs these for each position: use shorter sequences."
    if evidence.roofline.ops_bound(ops) == "host":
        return f"The calls are too small. {for_small_calls(evidence)}"
    if _builds_a_mask(evidence, ops):
        return _MASK
    by_name = slowest_first(ops, lambda op: op.name)
    for main in by_name:
        name = main[0].name
        if seconds_of(main) < _LEAST_MAIN * seconds_of(ops):
            break
        family = main[0].family or ("" if name.startswith("aten::") else "custom")
        # Advice for a family must cover most of the group: a norm's casts are not stray copies.
        is_usual = 2 * seconds_of(op for op in ops if op.family == main[0].family) >= seconds_of(
            ops
        )
        if family == "dropout" and not evidence.has_backward:
            return "Dropout runs though nothing is trained: call eval()."
        if family == "fill" and main[0].phase == "backward":
            return _SLICES
        if name == _EMBEDDING and _is_tied(evidence, main):
            return _TIED
        if remedy := _REMEDIES.get(name) or (_REMEDIES.get(family) if is_usual else None):
            return remedy.format(it="It" if len(by_name) == 1 else name)
        if benchmark_of(main[0]) == "batch_norm" and not evidence.has_backward:
            return "For inference, call eval() and fold the norm into the layer before it."
    if evidence.is_compiled:
        return "torch.compile did not fuse it: look for graph breaks, or code outside its reach."
    return "Each such op is a pass over its data: torch.compile fuses neighbouring ones."


def _is_tied(evidence: Evidence, gradients: Sequence[Op]) -> bool:
    """Whether the table whose gradients take the most time is tied to another layer.

    A tied weight counts for each of its modules, and only once in the total. That may be another
    weight, so each backward pass must also add a second gradient to the table's.
    """
    profile = evidence.profile
    sizes = {each.name: each.own_params or 0 for each in profile.modules}
    size = sizes.get(slowest(gradients, lambda op: op.module)[0].module or "", 0)
    twice = sum(sizes.values()) - (profile.total.params or 0)

    def is_summed(gradient: Op) -> bool:
        beside = (op for op in evidence.ops_in[gradient.module] if op.phase == "backward")
        return sum(op.calls for op in beside if op.name in _SUMS) >= gradient.calls

    alike = (op for op in gradients if sizes.get(op.module or "") == size)
    return 0 < size <= twice and any(map(is_summed, alike))


def _builds_a_mask(evidence: Evidence, ops: Sequence[Op]) -> bool:
    """Whether the ops mostly make a triangle, in a job that has attention."""
    parts = [op for op in ops if op.family == "fill" or op.name.startswith(_TRIANGLES)]
    beside = (op for name in {op.module for op in parts} for op in evidence.ops_in[name])
    has_triangle = any(op.name.startswith(_TRIANGLES) for op in beside)
    has_attention = any(op.family in ("attention", "softmax") for op in evidence.ops)
    return has_triangle and has_attention and 2 * seconds_of(parts) > seconds_of(ops)


def for_product(evidence: Evidence, op: Op) -> str:
    """Returns the advice for an op with MACs that is slow for its size."""
    roofline, shapes = evidence.roofline, op.shapes or ()
    on_cpu = op.device == "cpu"
    if roofline.op_bound(op) == "host":
        return f"The calls are too small. {for_small_calls(evidence)}"
    if on_cpu and (op.dtype or "").endswith("float16"):
        return "Few CPUs multiply 16-bit matrices fast: try float32."
    if op.family == "convolution" and len(shapes) >= 2 and len(shapes[0]) == len(shapes[1]) > 2:
        return _for_convolution(op, shapes[0], shapes[1])
    if sizes := matrix_sizes(op):
        unit = 1 if on_cpu else _ALIGNMENT.get(roofline.precision(op), 1)
        if odd := max((size for size in sizes if size % unit and size > _TILE), default=0):
            return (
                f"{odd} is no multiple of {unit}, which the matrix units need: pad it to "
                f"{odd + -odd % _TILE}, a multiple of {_TILE}."
            )
        if min(sizes) < _TILE // 2:
            return (
                f"A side of {min(sizes)} is too thin to fill the device: use a larger batch if "
                "that is the side, or else join several such products."
            )
    if op.family == "attention" and op.name.startswith("aten::"):
        mask = ", or do without a mask" * (on_cpu or "flash" not in op.name)  # flash takes none
        return f"Try another kernel, with torch.nn.attention.sdpa_kernel{mask}."
    suspects = "denormal values, and other work on the cores" if on_cpu else "other work on the GPU"
    return f"Its shapes do not explain that. Look for strided inputs, {suspects}."


def _for_convolution(op: Op, image: Sequence[int], weight: Sequence[int]) -> str:
    tries = ["channels_last"] * (len(weight) == 4) + ["cudnn.benchmark"] * (op.device == "cuda")
    remedy = f"try {' and '.join(tries) or 'a larger batch'}"
    if weight[1] == 1 and image[1] > 1:
        return f"A depthwise convolution does little arithmetic for each byte: {remedy}."
    if weight[1] < 8:
        return f"It has too few input channels to fill the device: {remedy}."
    return f"Its shapes do not explain that: {remedy}."
