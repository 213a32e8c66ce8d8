"""An H100 that computes nothing, for any build of torch. Importing this changes torch for good.

Its tensors are fake CUDA tensors, so Dynamo, the decompositions and Inductor all take their CUDA
paths. The generated code runs, forward and backward, but its Triton kernels are never compiled.
"""

import contextlib
import ctypes
import os
import tempfile
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree, _triton

from tests.building import compile_against_torch

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=64 * 1024,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
    warp_size=32,
)
_SPARE_KEY = "CustomRNGKeyId"
aten = torch.ops.aten


class Memory(FakeTensorMode):
    """Makes the card's tensors, and passes each of their ops through the dispatcher as CUDA's.

    An op on fake tensors ends in Python, above flopsx's taps. So it is sent on from there to a
    key that nothing else uses, just above CUDA's, whose kernel works out the fake result.
    """

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self._thread = threading.local()

    def dispatch(self, op, types, args=(), kwargs=None):
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

        def compute():
            with torch._C._ForceDispatchKeyGuard(*keys):
                return FakeTensorMode.dispatch(self, op, types, args, kwargs or {})

        if vars(self._thread) or not types or op.is_view or op.namespace == "prim":
            return compute()
        spare = torch._C._dispatch_key_parse(_SPARE_KEY)
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), spare):
            torch.library.impl(op.name(), _SPARE_KEY, lambda *_, **__: self._thread.compute())
        self._thread.compute = compute
        try:
            with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(spare):
                return op(*args, **kwargs or {})
        finally:
            del self._thread.compute


def empty(sizes, strides, dtype):
    with memory:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=_current_device())


def to_card(value):
    """Copies a tensor, or moves a module or a BlockMask in place."""
    if torch.is_tensor(value):
        return _like(value)
    if not isinstance(value, torch.nn.Module):
        vars(value).update(_pytree.tree_map_only(torch.Tensor, _like, vars(value)))
        return value
    for module in value.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(_like(each), each.requires_grad))
        for name, each in list(module.named_buffers(recurse=False)):
            setattr(module, name, _like(each))
    return value


def launch(name, source, *args, **kwargs):
    """Is called for each Triton kernel that the generated code launches. Tests replace it."""


def choose(choices):
    """Stands for the benchmarks that choose how a product runs. Tests replace it."""
    templates = [each for each in choices if type(each).__name__ == "TritonTemplateCaller"]
    return (templates or choices)[0]


def tensor(*sizes, dtype=torch.bfloat16, grad=False):
    return _like(torch.empty(sizes, dtype=dtype, device="meta", requires_grad=grad))


def _allocate(sizes, strides=None, *, dtype=None, **_):
    strides = strides or torch.empty(sizes, device="meta").stride()
    return empty(sizes, strides, dtype)


def _like(other):
    return empty(other.shape, other.stride(), other.dtype).requires_grad_(other.requires_grad)


def _current_device():
    return torch.device("cuda", _driver.get_device())


def _build_driver():
    return ctypes.CDLL(compile_against_torch(Path(__file__).with_name("driver.cpp")))


@contextlib.contextmanager
def _on_device(index):
    previous = _driver.get_device()
    torch.cuda.set_device(index)
    try:
        yield
    finally:
        _driver.set_device(previous)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """CUDA's choice of a fused kernel is in a library that a CPU build lacks."""
    scale = options.get("scale")
    if attn_mask is None:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    bias = attn_mask.expand(*query.shape[:3], key.shape[2])
    trains = torch.is_grad_enabled() and query.requires_grad
    cudnn = aten._scaled_dot_product_cudnn_attention
    return cudnn(query, key, value, bias, trains, dropout_p, is_causal, scale=scale)[0]


def _install_device():
    _driver.install()
    cuda = torch.cuda
    cuda._lazy_init = lambda: None
    torch._subclasses.fake_tensor.init_gpu_context = lambda device: None  # it would allocate
    cuda.is_initialized = cuda.is_bf16_supported = lambda **_: True
    cuda.get_device_properties = lambda device=None: PROPERTIES
    cuda.device_count = lambda: 2
    cuda.current_device = lambda: _driver.get_device()
    cuda.set_device = lambda device: _driver.set_device(cuda._get_device_index(device, True))
    cuda._DeviceGuard = _on_device
    cuda.manual_seed_all = lambda seed: None
    cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.accelerator.max_memory_allocated = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = empty
    guards._reinterpret_tensor = lambda x, sizes, strides, offset=0: empty(sizes, strides, x.dtype)


def _install_kernels():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a CUDA build has kernels of its own for these
        for op in ("empty.memory_format", "empty_strided"):
            _kernels.impl(op, _allocate, "CUDA")
        for key in ("AutogradCUDA", "CUDA"):
            _kernels.impl("scaled_dot_product_attention", _attention, key)


def _install_compiler():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _cache.name
    _triton.has_triton = _triton.has_triton_tma_device = lambda **_: True
    _triton.triton_hash_with_backend = lambda: "H100"

    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import async_compile, config, select_algorithm
    from torch._inductor.runtime import triton_helpers

    def kernel(_, name, source, device_str=None):
        return SimpleNamespace(run=lambda *args, **kwargs: launch(name, source, *args, **kwargs))

    CudaInterface.device = _on_device
    triton_helpers.set_driver_to_gpu = lambda: None
    async_compile.AsyncCompile.triton = kernel
    selector = select_algorithm.get_algorithm_selector_cache()
    selector.add_preprocessing_fn(lambda choices: [choose(choices)] if choices else [])
    # The caches cannot store fake tensors, and the two passes would run kernels while compiling.
    torch._functorch.config.enable_autograd_cache = config.fx_graph_cache = False
    config.shape_padding = config.joint_graph_constant_folding = False
    config.compile_threads = 1


_driver, _cache = _build_driver(), tempfile.TemporaryDirectory()
_kernels = torch.library.Library("aten", "IMPL")
_install_device()  # first, since Dynamo keeps the functions of torch.cuda that it imports
_install_compiler()
_install_kernels()
memory = Memory()
