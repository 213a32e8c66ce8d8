"""Chooses the benchmarked op whose measured rates predict the time of another op."""

from flopsx.analysis.op_groups import is_backward_op
from flopsx.result.op import Op

PRODUCT = "product"
POINTWISE = "add"

# Each benchmark with the ops that it stands for. Any other op without MACs is timed as an addition.
_MEMBERS = {
    "copy": "copy clone _to_copy cat stack constant_pad_nd slice_backward select_backward index "
    "index_select embedding gather repeat roll",
    "fill": "fill zero embedding_dense_backward nll_loss_backward",
    "mul": "mul div",
    "neg": "neg relu clamp clamp_min hardtanh pow abs sqrt",
    "exp": "exp log rsqrt sin cos sigmoid tanh erf softplus",
    "sum": "sum mean amax max norm linalg_vector_norm",
    "gelu": "gelu",
    "gelu_backward": "gelu_backward",
    "silu": "silu",
    "silu_backward": "silu_backward",
    "softmax": "_softmax _safe_softmax _log_softmax",
    "softmax_backward": "_softmax_backward_data",
    "log_softmax_backward": "_log_softmax_backward_data",
    "layer_norm": "native_layer_norm native_group_norm _fused_rms_norm",
    "layer_norm_backward": "native_layer_norm_backward native_group_norm_backward "
    "_fused_rms_norm_backward",
    "batch_norm": "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm",
    "batch_norm_backward": "native_batch_norm_backward cudnn_batch_norm_backward "
    "miopen_batch_norm_backward",
    "max_pool": "max_pool2d_with_indices",
    "bernoulli": "bernoulli uniform normal",
    "adam": "_fused_adam _fused_adamw _fused_sgd",
}
_BENCHMARKS = {name: benchmark for benchmark, ops in _MEMBERS.items() for name in ops.split()}


def benchmark_of(op: Op) -> str:
    if not op.macs:
        name = op.name.rpartition("::")[2].removeprefix("_foreach_").removesuffix("_")
        return _BENCHMARKS.get(name, POINTWISE)
    if op.family not in ("attention", "convolution"):
        return PRODUCT
    return "causal_" * bool(op.masked_macs) + f"{op.family}" + "_backward" * is_backward_op(op)
