"""Measures the rates that each family of ops reaches on a device, by size."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from flopsx.analysis.prediction.benchmarks import POINTWISE, PRODUCT, benchmark_of
from flopsx.capture.modules.contents import tensors_in
from flopsx.capture.source import StepSource
from flopsx.options import Options
from flopsx.result.hardware import Hardware, MeasuredRates
from flopsx.result.op import Op

_SLOW_SECONDS = 0.03  # nothing larger is tried after a call that took this long
_SAMPLING_SECONDS = 0.02
_MOST_CALLS = 64
_WIDTH = 1024
_COLD_BYTES = 2**26  # more than caches hold

_Make = Callable[..., Tensor]
_Call = Callable[[], Any]
aten = torch.ops.aten


class _Trial(NamedTuple):
    """`macs` is 0 for an op that is measured by its bytes."""

    call: _Call
    bytes: int
    macs: int = 0


def measure_rates(
    ops: Sequence[Op], device: torch.device, peaks: Hardware
) -> tuple[MeasuredRates, ...]:
    rates = dict(peaks.flops)
    wanted: dict[tuple[str, str], list[Op]] = {(POINTWISE, "float32"): []}
    for op in ops:
        if op.calls and op.dtype and op.dtype in rates:
            wanted.setdefault((benchmark_of(op), op.dtype), []).append(op)
    curves = []
    for (benchmark, dtype), members in wanted.items():
        make = partial(_varied, dtype=getattr(torch, dtype), device=device)
        # Large enough to fill the device: a product of this side takes some milliseconds.
        side = 2 ** round(math.log2(rates.get(dtype, 1e11) * 0.01) / 3)
        trials = _trials(benchmark, make, min(8192, max(side, 256)), members)
        if points := _points(trials, device):
            curves.append(MeasuredRates(benchmark, dtype, points))
    return tuple(curves)


def launch_seconds(device: torch.device) -> float:
    """Return the time per op of a Transformer block that is too small to keep a device busy."""
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, device=device, dtype=torch.float32)
    tokens = torch.ones(2, 2, 16, device=device, dtype=torch.float32)

    def step() -> None:
        block(tokens).sum().backward()
        block.zero_grad()

    source = StepSource(Options(timing="events"))
    try:
        source.start(block)
        step()
    finally:
        source.abort()
    return _seconds(step, 0, device, samples=7) / sum(op.calls for op in source.result().ops)


def _points(trials: Iterable[_Trial], device: torch.device) -> tuple[tuple[float, float], ...]:
    points = {}
    # The device may lack a kernel in this dtype, or the memory for the largest size.
    with contextlib.suppress(RuntimeError):
        for call, moved, macs in trials:
            seconds = _seconds(call, moved, device, samples=7 if macs else 3)
            points[macs / moved if macs else moved] = (macs or moved) / seconds
            if seconds > _SLOW_SECONDS:
                break
    return tuple(sorted(points.items()))


def _seconds(call: _Call, moved: int, device: torch.device, samples: int) -> float:
    """Time a call. Its results are kept, as a model's are, since fresh memory costs more."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        kept = [call() for _ in range(count)]
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        del kept
        return (time.perf_counter() - started) / count

    timed(1)
    room = _COLD_BYTES if device.type == "cpu" else 16 * _COLD_BYTES
    count = max(1, min(_MOST_CALLS, room // max(moved, 1), int(_SAMPLING_SECONDS / 2 / timed(1))))
    return statistics.median(timed(count) for _ in range(samples))


def _varied(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make a tensor of varied values, since constant ones would draw less power than real data."""
    row = torch.randn(1, shape[-1], device=device, dtype=torch.float32)
    column = torch.randn(*shape[:-1], 1, device=device, dtype=torch.float32)
    return (column.to(dtype) + row.to(dtype)).view(shape)


def _size(*values: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))


def _trials(benchmark: str, make: _Make, side: int, ops: Sequence[Op]) -> Iterator[_Trial]:
    """Yield the calls that measure a benchmark for ops like these, from the smallest up."""
    if benchmark == PRODUCT:
        yield from _products(make, side)
    elif ops and ops[0].macs and ops[0].family == "attention":
        shapes = max(ops, key=lambda op: op.macs or 0).shapes
        head = min(shapes[0][-1], 256) if shapes and shapes[0] else 64
        yield from _attention(make, side, head, "causal" in benchmark, "backward" in benchmark)
    elif ops and ops[0].macs:
        yield from _convolutions(make, side, "backward" in benchmark)
    else:
        for rows in (4, 64, 512, 4096, 16384, 65536)[: 5 + (side > 2048)]:
            function, *arguments = _BY_BYTES[benchmark](make(rows, _WIDTH), make(rows, _WIDTH))
            call = partial(function, *arguments)
            yield (trial := _Trial(call, _size(arguments, call())))
            if all((op.bytes or 0) <= trial.bytes * op.calls for op in ops) and rows >= 512:
                return


def _products(make: _Make, side: int) -> Iterator[_Trial]:
    """A model reads each weight once, and so never finds it in a cache."""
    first = make(side, side)
    weights = [first, *(first.clone() for _ in range(min(64, _COLD_BYTES // first.nbytes + 1)))]
    in_turn = itertools.cycle(weights)
    for rows in (1, 4, 16, 64, 256, 1024, 8192):
        if rows <= side * 4:
            inputs = make(rows, side)
            moved = first.nbytes + 2 * inputs.nbytes
            yield _Trial(partial(_times_next, inputs, in_turn), moved, rows * side * side)


def _times_next(inputs: Tensor, weights: Iterator[Tensor]) -> Tensor:
    return functional.linear(inputs, next(weights))


def _attention(make: _Make, side: int, head: int, causal: bool, backward: bool) -> Iterator[_Trial]:
    tokens = 2 * side if side <= 2048 else 16 * side
    lengths = [(length, length) for length in (32, 128, 256, 512, 1024, 2048, 8192)]
    for queries, keys in lengths if causal or backward else [(1, 512), *lengths]:
        heads = max(1, tokens // keys)
        inputs = [make(1, n, heads, head).transpose(1, 2) for n in (queries, keys, keys)]
        function = partial(functional.scaled_dot_product_attention, is_causal=causal)
        yield _trial_of(function, inputs, 2 * heads * queries * keys * head, backward)


def _convolutions(make: _Make, side: int, backward: bool) -> Iterator[_Trial]:
    batch = 2 if side <= 2048 else 64
    for channels, groups, width in ((32, 32, 28), (16, 1, 56), (64, 1, 28), (128, 1, 28)):
        images, weight = (
            make(batch, channels, width, width),
            make(channels, channels // groups, 3, 3),
        )
        function = partial(functional.conv2d, padding=1, groups=groups)
        yield _trial_of(function, [images, weight], weight.numel() * batch * width**2, backward)


def _trial_of(function: _Make, inputs: list[Tensor], macs: int, backward: bool) -> _Trial:
    output = function(*(each.requires_grad_(backward) for each in inputs))
    moved = _size(inputs, output)
    if not backward:
        return _Trial(partial(function, *inputs), moved, macs)
    gradient = torch.ones_like(output)
    call = partial(torch.autograd.grad, output, inputs, gradient, retain_graph=True)
    return _Trial(call, 2 * moved, 2 * macs)


def _layer_norm_backward(x: Tensor, y: Tensor) -> tuple[Any, ...]:
    _, mean, scale = aten.native_layer_norm(x, [_WIDTH], y[0], y[1], 1e-5)
    return aten.native_layer_norm_backward, y, x, [_WIDTH], mean, scale, y[0], y[1], [True] * 3


def _batch_norm(x: Tensor, y: Tensor) -> tuple[Any, ...]:
    return torch.native_batch_norm, _images(x), y[0, :4], y[1, :4], None, None, True, 0.1, 1e-5


def _batch_norm_backward(x: Tensor, y: Tensor) -> tuple[Any, ...]:
    function, images, weight, *rest = _batch_norm(x, y)
    _, mean, scale = function(images, weight, *rest)
    given = (_images(y), images, weight, None, None, mean, scale, True, 1e-5, [True] * 3)
    return aten.native_batch_norm_backward, *given


def adamw_step(*lists: Sequence[Tensor]) -> None:
    """Run fused AdamW on lists of parameters, gradients, both moments and step counts."""
    fused: Any = torch._fused_adamw_
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    fused(*lists[:4], [], lists[4], **settings, amsgrad=False, maximize=False)


def _adam(x: Tensor, y: Tensor) -> tuple[Any, ...]:
    count = torch.ones((), dtype=torch.float32, device=x.device)

    def step(*tensors: Tensor) -> Any:
        adamw_step(*([each] for each in tensors), [count])
        return tensors[0], *tensors[2:]

    return step, x, y, y.clone(), y.abs()


def _images(x: Tensor) -> Tensor:
    return x.view(-1, 4, 32, 32)


# Each entry takes two matrices, and returns the function to time followed by its arguments.
_BY_BYTES: dict[str, Callable[[Tensor, Tensor], tuple[Any, ...]]] = {
    POINTWISE: lambda x, y: (torch.add, x, y),
    "copy": lambda x, y: (torch.clone, x),
    "fill": lambda x, y: (x.new_zeros, x.shape),
    "mul": lambda x, y: (torch.mul, x, y[0]),
    "neg": lambda x, y: (torch.neg, x),
    "exp": lambda x, y: (torch.sigmoid, x),
    "sum": lambda x, y: (torch.sum, x, 0),
    "gelu": lambda x, y: (functional.gelu, x),
    "gelu_backward": lambda x, y: (aten.gelu_backward, y, x),
    "silu": lambda x, y: (functional.silu, x),
    "silu_backward": lambda x, y: (aten.silu_backward, y, x),
    "softmax": lambda x, y: (torch.log_softmax, x, 1),
    "softmax_backward": lambda x, y: (aten._softmax_backward_data, y, x, 1, x.dtype),
    "log_softmax_backward": lambda x, y: (aten._log_softmax_backward_data, y, x, 1, x.dtype),
    "layer_norm": lambda x, y: (functional.layer_norm, x, [_WIDTH], y[0], y[1]),
    "layer_norm_backward": _layer_norm_backward,
    "batch_norm": _batch_norm,
    "batch_norm_backward": _batch_norm_backward,
    "max_pool": lambda x, y: (aten.max_pool2d_with_indices, _images(x), 3, 2, 1),
    "bernoulli": lambda x, y: (partial(torch.Tensor.bernoulli_, x), 0.9),
    "adam": _adam,
}
