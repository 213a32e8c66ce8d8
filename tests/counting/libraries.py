"""Stand-ins for the kernel libraries, with their names and schemas but no arithmetic."""

import contextlib
import sys
import types

import torch

from tests.helpers import observe

_PLACEHOLDERS = {"int": 0, "SymInt": 0, "float": 0.0, "bool": False, "str": "auto"}

_MASK_2 = (
    "float dropout_p, float softmax_scale, bool causal, SymInt window_size_left=-1, "
    "SymInt window_size_right=-1, float softcap=0., Tensor? alibi_slopes=None"
)
_PACKED_2 = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_SAVED = "Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse"
_GRADIENTS = "Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv"
_WINDOW = "int window_size_left=-1, int window_size_right=-1"
_FORWARD_3 = (
    "Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? {qv}, {out}, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new, Tensor? seqused_q, "
    "Tensor? seqused_k, int? max_seqlen_q, int? max_seqlen_k, Tensor? page_table, "
    "Tensor? kv_batch_idx, Tensor? leftpad_k, Tensor? rotary_cos, Tensor? rotary_sin, "
    "Tensor? seqlens_rotary, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    f"float softmax_scale, bool {{causal}}, {_WINDOW}, int attention_chunk=0"
)
# The arguments of FlashAttention's ops. Those that follow them in the library affect no count.
FLASH = {
    "flash_attn::_flash_attn_forward": f"Tensor q, Tensor k, Tensor v, {_MASK_2}",
    "flash_attn::_flash_attn_varlen_forward": f"Tensor q, Tensor k, Tensor v, {_PACKED_2}, "
    f"{_MASK_2}, bool return_softmax=False, Tensor? block_table=None, Tensor? leftpad_k=None, "
    "Tensor? seqused_k=None",
    "flash_attn::_flash_attn_backward": f"{_SAVED}, {_GRADIENTS}, {_MASK_2}",
    "flash_attn::_flash_attn_varlen_backward": f"{_SAVED}, {_GRADIENTS}, {_PACKED_2}, {_MASK_2}",
    "flash_attn_3::_flash_attn_forward": _FORWARD_3.format(
        qv="qv", out="Tensor? out_", causal="causal"
    ),
    "flash_attn_3::fwd": _FORWARD_3.format(qv="q_v", out="Tensor(a!)? out", causal="is_causal"),
    "_vllm_fa3_C::fwd": _FORWARD_3.format(qv="q_v", out="Tensor!? out", causal="is_causal").replace(
        "Tensor q,", "Tensor! q,"
    ),
    "flash_attn_3::_flash_attn_backward": f"{_SAVED}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    f"Tensor? sequed_q, Tensor? sequed_k, int? max_seqlen_q, int? max_seqlen_k, {_GRADIENTS}, "
    f"float? softmax_scale, bool is_causal, {_WINDOW}",
}


def new(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@contextlib.contextmanager
def library_op(name, schema, kernel=lambda *_: None, key="CPU"):
    """Defines an op. Yields a function that calls it, with placeholders for missing arguments."""
    space, _, full = name.partition("::")
    base, _, overload = full.partition(".")
    with torch.library._scoped_library(space, "FRAGMENT") as library:
        library.define(full + schema)
        library.impl(full, kernel, key)
        op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")

        def placeholder(kind):
            if kind.startswith("Optional"):
                return None
            return new(0) if kind == "Tensor" else _PLACEHOLDERS[kind]

        def call(**given):
            lacking = (each for each in op._schema.arguments if not each.has_default_value())
            usual = {e.name: placeholder(str(e.type)) for e in lacking if e.name not in given}
            return op(**usual | given)

        yield call


def flash_op(name, kernel=None, key="CPU"):
    """A forward op returns a tensor like its query, and a backward op an empty one."""
    usual = lambda q, *_: q.new_empty(0 if "backward" in name else q.shape)  # noqa: E731
    return library_op(name, f"({FLASH[name]}) -> Tensor", kernel or usual, key)


def only_row(name, schema, result=None, /, **given):
    """The row of one call of an op that returns `result`."""
    with library_op(name, schema, lambda *_, **__: result) as call:
        (row,) = observe(lambda: call(**given)).ops
    return row


@contextlib.contextmanager
def extension(name, **functions):
    """Puts a module among the imported ones, as Transformer Engine does with its extension."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(functions)
    try:
        yield module
    finally:
        del sys.modules[name]
