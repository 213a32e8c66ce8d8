import copy
import gc
import pickle
import sys
import traceback
import weakref

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear, observe, run_python


def network():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3),
        nn.BatchNorm1d(8),
        nn.Dropout(0.3),
        nn.TransformerEncoderLayer(6, 2, 16, batch_first=True),
        nn.LSTM(6, 4),
    )


def training_outcome():
    torch.manual_seed(1)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        output = model(torch.randn(2, 4, 8))[0]
        output.square().sum().backward()
        optimizer.step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return [output, *gradients, *model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("detail", ["op", "module"])
def test_outputs_gradients_and_random_state_are_bit_identical(detail):
    flopsx.uninstall()
    plain = training_outcome()
    with flopsx.profile(detail=detail):
        observed = training_outcome()
    assert all(torch.equal(*pair) for pair in zip(plain, observed, strict=True))


def test_nothing_is_left_on_modules_or_in_their_copies():
    def attributes(model):
        return [set(vars(module)) for module in model.modules()], list(model.state_dict())

    model = network().eval()
    before = attributes(model)
    with flopsx.profile(model):
        model(torch.randn(2, 4, 8))
        assert attributes(model) == attributes(copy.deepcopy(model)) == before
        assert b"flopsx" not in pickle.dumps(model)
    assert attributes(model) == before


def test_torch_is_put_back_as_it_was():
    owners = (nn.Module, checkpoint._CheckpointFrame, torch.cuda.CUDAGraph)
    before = [dict(vars(owner)) for owner in owners], list(sys.meta_path)
    observe(lambda: linear()(batch()))
    assert ([dict(vars(owner)) for owner in owners], list(sys.meta_path)) == before


def test_no_tensor_or_model_is_kept_alive():
    model, x = linear(), batch()
    with flopsx.profile(model) as profiler:
        output = model(x)
        output.sum().backward()
        references = [weakref.ref(each) for each in (x, output, x.untyped_storage())]
        del x, output
        assert [reference() for reference in references] == [None] * 3
    references = [weakref.ref(model), weakref.ref(model.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 2
    assert profiler.result()[""].params == 128


def test_parameters_can_be_swapped_during_a_profile():
    model = linear()
    with flopsx.profile(model) as profiler:
        model(batch()).sum().backward()
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.zeros(16, 8).double()))
    assert profiler.result()[""].param_bytes == 1024


def test_tracebacks_have_no_extra_frames():
    def frames():
        with pytest.raises(ZeroDivisionError) as caught:
            nn.Sequential(Calls(lambda _, x: 1 / 0))(batch())
        return [frame.name for frame in traceback.extract_tb(caught.tb)]

    plain = frames()
    with flopsx.profile():
        assert frames() == plain


def test_the_fused_encoder_path_is_still_taken():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    names = {op.name for op in flopsx.measure(layer, input_shape=(1, 8, 16)).ops}
    assert names == {"aten::_transformer_encoder_layer_fwd"}


def test_torch_profiler_works_beside_it():
    model = linear()
    with flopsx.profile(model) as profiler, torch.profiler.profile() as theirs:
        model(batch()).sum().backward()
    assert profiler.result()[""].backward.macs == 512
    assert [event.count for event in theirs.key_averages() if event.key == "aten::mm"] == [2]


def test_export_gives_the_same_graph_and_counts_nothing():
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.ConstantPad1d(1, 0))
    dynamic = ({0: torch.export.Dim("batch")},)

    def graph():
        program = torch.export.export(model, (batch(),), dynamic_shapes=dynamic)
        return program.run_decompositions().graph_module.code

    flopsx.uninstall()
    plain = graph()
    with flopsx.profile(model) as profiler:
        assert graph() == plain
    assert (profiler.result()[""].calls, profiler.result().total.all_phases.macs) == (0, 0)


def test_a_forked_child_is_unobserved_and_can_profile_for_itself():
    run_python("""
        import os, torch, flopsx
        torch.set_num_threads(1)
        model, x = torch.nn.Linear(8, 16), torch.ones(4, 8)
        with flopsx.profile(model) as profiler:
            child = os.fork()
            model(x)
            if child == 0:
                assert flopsx.measure(model, x).total.forward.macs == 512
                profiler.step()
        assert profiler.result().total.forward.macs == (512 if child else 0)
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)


def test_the_interpreter_exits_cleanly_during_a_profile():
    run = run_python(
        """
        import sys, torch, flopsx
        model = torch.nn.Linear(8, 16)
        flopsx.profile(model).start()
        loss = model(torch.ones(4, 8)).sum()
        with flopsx.region("last"):
            sys.exit(3)
        """,
        check=False,
    )
    assert (run.returncode, run.stderr) == (3, "")


def test_a_first_step_leaves_nothing_on_the_heap_between_the_users_tensors():
    """Small blocks there would split the holes that large tensors reuse, and grow the process."""
    run = run_python("""
        import ctypes, torch, flopsx
        from ctypes import c_int
        from torch import nn

        class Usage(ctypes.Structure):
            _fields_ = [("_", c_int * 7), ("bytes", c_int), ("__", c_int * 2)]

        usage = ctypes.CDLL(None).mallinfo
        usage.restype = Usage
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2000)))

        def growth():
            before = usage().bytes
            model(torch.ones(3, 2)).sum().backward()
            return usage().bytes - before

        growth(), growth()
        with flopsx.profile(model) as profiler:
            print(growth(), len(profiler.result().ops))
    """)
    grown, rows = map(int, run.stdout.split()[-2:])
    assert rows > 6000
    assert grown < 8 * rows  # a row takes about 200 bytes


def test_torchs_own_profiler_still_sees_the_ranges_that_flopsx_taps():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(1, 4)).sum().backward()
    with (
        flopsx.profile(model) as profiler,
        torch.profiler.profile(acc_events=True) as theirs,
        torch.profiler.record_function("mine"),
    ):
        optimizer.step()
    assert {"mine", "Optimizer.step#SGD.step"} <= {event.name for event in theirs.events()}
    assert {op.phase for op in profiler.result().ops} == {"optimizer"}


@pytest.mark.parametrize("memory", [False, True])
def test_a_module_that_its_own_class_refers_to_is_not_kept_alive(memory):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    with flopsx.profile(model, memory=memory) as profiler:
        model(torch.ones(4)).sum().backward()
    assert profiler.result()["0"].params == 24
    layer = weakref.ref(model[0])
    del model
    gc.collect()
    assert layer() is None
