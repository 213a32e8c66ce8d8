"""Tells what a GPU kernel does from its name, for work that has no cost rule."""

import functools
import re

# The first match counts. Inductor names a kernel after all the ops that it came from.
_FAMILIES = {
    "fused": r"^triton_(?!tem)",
    "communication": r"^[nr]ccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"
    r"|cross_device_reduce",
    "attention": r"flash(::|_?fwd|_?bwd)|fmha|attention|attn|sdpa",
    "convolution": r"conv(?!ert)|[dw]grad|fprop|winograd|scudnn|igemm_",
    "product": r"gemm|gemv|matmul|^bmm_|^cijk_|nvjet|^triton_tem|marlin|wvsplitk",
    "normalization": r"(batch|layer|group|rms)_?norm|::bn_[fb]w",
    "softmax": r"softmax",
    "pointwise": r"^at::native::\w*elementwise_kernel",
    "reduction": r"^at::native::reduce_kernel",
    "copy": r"^memcpy$",
    "fill": r"^memset$",
}
_PATTERNS = {family: re.compile(pattern) for family, pattern in _FAMILIES.items()}
_TF32 = re.compile(r"tf32|xf32|s1688")


@functools.lru_cache(maxsize=4096)
def kernel_family(name: str) -> str | None:
    name = name.lower()
    return next((family for family, pattern in _PATTERNS.items() if pattern.search(name)), None)


def uses_tf32(name: str) -> bool:
    """Takes the name of a kernel that multiplies float32 matrices."""
    return bool(_TF32.search(name.lower()))
