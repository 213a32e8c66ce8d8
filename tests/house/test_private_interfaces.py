"""The private parts of torch that flopsx relies on. A release that moves one fails here by name.

Those in C++ fail to compile if they move, so what is checked here is how they behave.
"""

import functools
import importlib
import inspect
import re

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import ROOT, batch, linear, observe

FSDP = "torch.distributed.fsdp"

# The files that use it, and what it uses.
ATTRIBUTES = [
    ("module_calls.py sitecustomize.py stacks.py", "torch.nn:Module._call_impl"),
    ("groups.py", "torch.distributed:distributed_c10d._world"),
    ("groups.py", "torch.distributed:ProcessGroup._get_sequence_number_for_group"),
    ("groups.py waits.py", "torch.distributed:ProcessGroup._device_types"),
    ("groups.py", "torch.distributed:ProcessGroup._get_backend"),
    ("contents.py", "torch:Tensor._cdata"),
    ("formulas.py", "torch._C:_get_schema"),
    ("formulas.py", "torch._C:_DisableTorchDispatch"),
    ("formulas.py", "torch._C:DisableTorchFunction"),
    ("formulas.py", "torch:ops.aten.mm._qualified_op_name"),
    ("formulas.py fusion.py", "torch:ops.aten.mm.default._schema"),
    ("formulas.py", "torch._library.custom_ops:CustomOpDef._qualname"),
    ("formulas.py", "torch.utils.flop_counter:flop_registry"),
    ("inputs.py", "torch.utils._pytree:tree_map_only"),
    ("dynamo.py", "torch._C._dynamo.eval_frame:set_code_exec_strategy"),
    ("dynamo.py", "torch._C._dynamo.eval_frame:_FrameExecStrategy"),
    ("emulation.py", "torch.utils.checkpoint:_infer_device_type"),
    ("emulation.py", "torch.optim.optimizer:_get_foreach_kernels_supported_devices"),
    ("emulation.py", "torch._dynamo.eval_frame:_callback_from_stance"),
    ("memo.py", "torch.library:Library._destroy"),
    ("memo.py", "torch:ops.aten.mm.default.py_kernels"),
    ("efficiencies.py", "torch:_fused_adamw_"),
    ("checkpoints.py", "torch.utils.checkpoint:_CheckpointFrame"),
    ("compiler.py", "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks"),
    ("compiler.py", "torch._dynamo.callback:CallbackTrigger.CUDAGRAPH_RECORDING"),
    ("compiled_graphs.py", "torch._inductor.output_code:CompiledFxGraph"),
    ("callers.py", "torch._dynamo.guards:_get_closure_vars"),
    ("parameters.py", "torch.distributed.tensor:DTensor._local_tensor"),
    ("parameters.py", "torch.ao.nn.quantized:Conv2d._weight_bias"),
    ("sharding.py", f"{FSDP}:FSDPModule._get_fsdp_state"),
    ("fsdp.py", f"{FSDP}._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward"),
    ("fsdp.py", f"{FSDP}._flat_param:FlatParamHandle.unshard"),
    ("fsdp.py", f"{FSDP}._exec_order_utils:_ExecOrderData.record_pre_forward"),
    ("loading.py", "torch.utils.data.dataloader:_BaseDataLoaderIter"),
    ("excluded_calls.py", "torch.serialization:_save"),
    ("excluded_calls.py", "torch.distributed.checkpoint.state_dict_saver:_save_state_dict"),
    ("rank.py", "torch.distributed.pipelining.stage:_PipelineStageBase.forward_one_chunk"),
]
# Attributes of instances, each with a class whose source sets or declares it.
FIELDS = [
    *(("contents.py", "torch.nn:Module", name) for name in ("_modules", "_parameters", "_buffers")),
    ("checkpoints.py", "torch.utils.checkpoint:_CheckpointFrame", "recompute_fn"),
    *(
        ("analysis.py", "torch._inductor.output_code:CompiledFxGraph", name)
        for name in ("source_code", "fx_kwargs")
    ),
    ("emulation.py", "torch:autocast", "_enabled"),
    ("marks.py", "torch._inductor.output_code:CompiledFxGraph", "compiled_fn_runner"),
    ("sharding.py", f"{FSDP}._common_utils:_FSDPState", "_handle"),
    ("sharding.py", f"{FSDP}._fully_shard._fsdp_param:FSDPParam", "_module_info"),
    ("sharding.py", f"{FSDP}._flat_param:FlatParamHandle", "_orig_param_dtype"),
    *(
        ("sharding.py", f"{FSDP}._flat_param:FlatParameter", name)
        for name in ("_numels", "_param_infos", "_shard_param_infos", "_shared_param_infos")
    ),
]


def resolve(path):
    module, attributes = path.split(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def users_of(name):
    use = re.compile(rf"""(?<!self)[."]{name}\b""")
    return {path.name for path in (ROOT / "flopsx").rglob("*.py") if use.search(path.read_text())}


@pytest.mark.parametrize(("user", "path"), ATTRIBUTES)
def test_an_attribute_exists_and_has_its_known_users(user, path):
    assert resolve(path) is not None
    assert users_of(re.split("[.:]", path)[-1]) == set(user.split())


@pytest.mark.parametrize(("user", "path", "name"), FIELDS)
def test_a_field_exists_and_has_one_user(user, path, name):
    assert re.search(rf"\b{name}\b", inspect.getsource(resolve(path)))
    assert users_of(name) == {user}


def test_every_method_that_is_wrapped_is_there():
    for _, path in ATTRIBUTES:
        importlib.import_module(path.split(":")[0])
    assert observe(lambda: None).notes == ()


def test_a_vectorcall_on_call_impl_sees_module_calls():
    assert flopsx.measure(nn.Sequential(nn.Identity()), None)["0"].calls == 1


def test_backend_select_lies_below_autocast_and_above_the_kernels():
    with torch.autocast("cpu", torch.bfloat16):
        profile = observe(lambda: batch() @ batch().T)
    assert [(op.dtype, op.calls) for op in profile.ops if op.macs] == [("bfloat16", 1)]


def test_sequence_numbers_and_record_function_name_a_nodes_maker():
    assert flopsx.measure(linear(), batch(), backward=True)[""].backward.macs == 512


def test_an_optimizer_step_opens_a_record_function_range():
    model = linear()
    model(batch()).sum().backward()
    assert observe(torch.optim.SGD(model.parameters()).step).total.optimizer.flops == 128


def test_fake_kernels_force_the_meta_key_on():
    with torch._subclasses.FakeTensorMode():
        assert observe(lambda: batch() @ batch().T).total.forward.macs == 0
