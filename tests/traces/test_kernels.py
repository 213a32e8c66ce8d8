"""Times on a device, from traces that are small enough to work out by hand."""

import pytest

import flopsx
from tests.helpers import report_text
from tests.traces.written import ADD, GEMM, NCCL, Trace, microseconds, one_product


def kernel_times(profile):
    return {op.name: microseconds(op.kernel_seconds) for op in profile.ops if op.kernel_seconds}


def test_a_kernel_goes_to_its_op_and_the_card_gives_the_mfu(tmp_path):
    profile = one_product().load(tmp_path)
    (op,) = profile.ops
    assert op[:8] == (
        "aten::mm",
        "",
        "forward",
        "bfloat16",
        "cuda",
        ((64, 32), (32, 16)),
        "exact",
        1,
    )
    assert (op.macs, op.bytes) == (64 * 32 * 16, 2 * (64 * 32 + 32 * 16 + 64 * 16))
    cost = profile[""].forward
    times = cost.kernel_seconds, cost.busy_seconds, cost.host_seconds, profile.wall_seconds
    assert list(map(microseconds, times)) == [50, 50, 20, 100]
    assert profile.analysis.mfu == pytest.approx(2 * 64 * 32 * 16 / 989e12 / 100e-6, rel=1e-3)


def test_the_outer_op_with_a_formula_gets_the_kernels_within_it(tmp_path):
    trace = Trace()
    trace.op("aten::matmul", 0, 50, [4, 8], [8, 2])
    trace.op("aten::mm", 1, 40, [4, 8], [8, 2])
    trace.run("aten::fill_", 2, 10, 3, [4, 2], kernel=ADD)
    trace.kernel(
        "Memset (Device)", 20, 2, trace.launch(10, name="cudaMemsetAsync"), cat="gpu_memset"
    )
    trace.kernel(GEMM, 30, 7, trace.launch(20, name="cuLaunchKernel"))
    profile = trace.load(tmp_path)
    assert kernel_times(profile) == {"aten::mm": 12}
    facts = profile.trace
    assert (facts.kernels, microseconds(facts.kernel_seconds)) == (2, 10)
    assert (facts.copies, microseconds(facts.copy_seconds)) == (1, 2)


def test_replayed_kernels_and_those_of_no_op_have_rows_by_name(tmp_path):
    trace = Trace()
    trace.module("Net_0", 0, 30)
    graph = trace.launch(5, name="cudaGraphLaunch")
    for start, name in ((10, GEMM), (30, ADD), (50, GEMM)):
        trace.kernel(name, start, 20, graph)
    trace.kernel("lost_its_launch", 70, 5, 99_999)
    profile = trace.load(tmp_path)
    assert [(op.name, op.module, op.calls, op.family) for op in profile.ops] == [
        ("kernel::lost_its_launch", None, 1, None),
        ("kernel::cutlass_80_tensorop_bf16_s16816gemm_64x64", "", 2, "product"),
        ("kernel::at::native::vectorized_elementwise_kernel", "", 1, "pointwise"),
    ]
    assert microseconds(profile.total.all_phases.kernel_seconds) == 65


def test_only_the_part_of_a_collective_that_nothing_hides_is_exposed(tmp_path):
    trace = Trace(rank=0)
    trace.run("aten::mm", 0, 10, 100, [8, 8], [8, 8])
    trace.all_reduce(5, 60, 80)
    profile = trace.load(tmp_path)
    (row,) = profile.collectives
    assert (row.name, row.calls, row.bytes, row.group_size, row.group) == (
        "all_reduce",
        1,
        4000,
        2,
        "3",
    )
    assert (microseconds(row.kernel_seconds), microseconds(row.busy_seconds)) == (80, 30)
    whole = profile.total.all_phases
    assert (microseconds(whole.kernel_seconds), microseconds(whole.busy_seconds)) == (180, 130)


def test_a_collective_in_a_graph_is_known_by_its_kernel(tmp_path):
    trace = Trace(rank=0)
    trace.kernel(NCCL, 10, 40, trace.launch(0, name="cudaGraphLaunch"))
    (row,) = trace.load(tmp_path).collectives
    assert (row.name, row.calls, row.bytes, row.group_size) == ("all_reduce", 1, None, None)


def test_idle_time_goes_to_the_module_that_kept_the_host(tmp_path):
    trace = Trace()
    trace.module("Net_0", 0, 600)
    trace.run("aten::mm", 0, 5, 10, [8, 8], [8, 8])
    trace.module("Slow_0", 10, 480)
    trace.module("Linear_0", 495, 10)
    trace.run("aten::mm", 498, 505, 95, [8, 8], [8, 8])
    profile = trace.load(tmp_path)
    assert microseconds(profile["Slow"].forward.device_wait_seconds) == 505 - 15
    assert (profile["Slow"].forward.seconds, profile["Linear"].forward.device_wait_seconds) == (
        0,
        0,
    )


def test_work_that_was_launched_in_time_is_not_blamed_on_the_host(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 10, [8, 8], [8, 8])
    trace.run("aten::mm", 100, 50_000, 10, [8, 8], [8, 8])
    profile = trace.load(tmp_path)
    assert microseconds(profile.total.all_phases.device_wait_seconds) == 5 + (102 - 15)
    assert "it had work queued and yet ran nothing" in report_text(profile)


def backward_on_its_own_thread():
    trace = Trace()
    trace.module("Net_0", 0, 100)
    for at, name, sequence in ((10, "First_0", 40), (50, "Second_0", 41)):
        trace.module(name, at, 20)
        trace.forward("aten::mm", at + 5, 10, [4, 8], [8, 8], sequence=sequence)
    trace.range("backward", 100, 200)
    for at, sequence, rows in ((110, 41, 2), (210, 40, 3)):
        trace.node("MmBackward0", at, 80, sequence)
        trace.run("aten::mm", at + 5, at + 10, 10 * rows, [rows, 8], [8, 8], thread=2)
    return trace


def as_flows(trace):
    for event in list(trace.events):
        if (sequence := event["args"].pop("Sequence number", None)) is not None:
            is_node = event["args"].pop("Fwd thread id")
            if not event["name"].startswith("autograd"):
                place = {key: event[key] for key in ("pid", "tid", "ts")}
                trace.events.append({"ph": "sf"[is_node], "cat": "fwdbwd", "id": sequence, **place})
    return trace


@pytest.mark.parametrize("change", [lambda trace: trace, as_flows])
def test_backward_goes_to_the_forward_module(tmp_path, change):
    profile = change(backward_on_its_own_thread()).load(tmp_path)
    assert (profile["First"].backward.macs, profile["Second"].backward.macs) == (3 * 64, 2 * 64)
    region = profile["backward"]
    assert microseconds(region.backward.kernel_seconds) == 50
    assert (
        microseconds(region.forward.host_seconds),
        microseconds(region.backward.host_seconds),
    ) == (40, 160)


def test_steps_follow_the_device_and_a_backlog_is_no_part_of_them(tmp_path):
    trace = Trace()
    trace.steps(0, 100, 200, 300, 302)
    trace.event("gpu_user_annotation", "ProfilerStep#0", 0, 1000, 7, pid=0)
    trace.kernel(GEMM, 0, 500, 1)
    for index in range(3):
        trace.run("aten::mm", 100 * index + 10, 500 + 1000 * index, 1000, [512, 512], [512, 512])
    profile = trace.load(tmp_path)
    assert (profile.steps, profile.step_times.follows_device) == (3, True)
    assert (microseconds(profile.step_times.min), microseconds(profile.step_times.max)) == (
        1000,
        1000,
    )
    assert (
        microseconds(profile.wall_seconds)
        == microseconds(profile.total.forward.busy_seconds)
        == 3500
    )
    assert profile.analysis.flops_per_second == pytest.approx(2 * 512**3 / 1e-3)
    assert not profile.analysis.is_lower_bound
    assert "For the first 500us, the GPU had a backlog" in report_text(profile)


def test_a_slow_first_step_is_a_warm_up(tmp_path):
    trace = Trace()
    trace.steps(0, 100_000, 101_000, 102_000, 103_000)
    for at in (99_000, 100_000, 101_000, 102_000):
        trace.run("aten::mm", at, at + 5, 990, [4096, 4096], [4096, 4096])
    profile = trace.load(tmp_path)
    assert (profile.step_times.count, microseconds(profile.warm_up.wall_seconds)) == (3, 99_000)
    assert profile.analysis.flops_per_second == pytest.approx(2 * 4096**3 / 1e-3)
    assert "host" not in [each.kind for each in profile.analysis.findings]


@pytest.mark.parametrize(("kernel", "peak"), [("sm80_xmma_gemm_tf32f32", 495e12), ("sgemm", 67e12)])
def test_the_kernel_tells_whether_float32_ran_as_tf32(tmp_path, kernel, peak):
    trace = Trace()
    trace.run("aten::mm", 0, 0, 1000, [512, 512], [512, 512], dtype="float", kernel=kernel)
    assert trace.load(tmp_path).analysis.mfu == pytest.approx(2 * 512**3 / 1e-3 / peak, rel=0.01)


def test_an_out_tensor_is_no_operand(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 10, [4, 8], [8, 2], [4, 2])
    (op,) = trace.load(tmp_path).ops
    assert (op.macs, op.bytes) == (64, 2 * (32 + 16 + 8))


def test_the_schema_of_2021(tmp_path):
    def old(name, at, shapes, kinds, thread="1", **more):
        args = {"Trace iteration": 0, "Input Dims": shapes, "Input type": kinds, **more}
        trace.event("Operator", name, at, 40, thread, args=args)
        trace.event("Runtime", "cudaLaunchKernel", at + 1, 1, thread, args={"correlation": at})
        trace.event("Kernel", "conv", at + 5, 10, "stream 7", pid=0, args={"correlation": at})

    trace = Trace()
    image, weight, output = [2, 4, 16, 16], [8, 4, 3, 3], [2, 8, 8, 8]
    trace.event("Operator", "my range", 0, 90, "1", args={"Trace iteration": 0})
    rest = ["", *["GenericList"] * 3, "Bool", "GenericList", "Int"]
    old("aten::convolution", 10, [image, weight, *[[]] * 7], ["float"] * 2 + rest)
    trace.op("CudnnConvolutionBackward", 100, 60, thread="2", args={"Fwd thread id": 1})
    old(
        "aten::cudnn_convolution_backward",
        110,
        [image, output, weight, []],
        ["float"] * 3 + ["GenericList"],
        "2",
    )
    profile = trace.load(tmp_path)
    each = 2 * 8 * 8 * 8 * 4 * 9
    assert [(op.phase, op.macs, op.accuracy) for op in profile.ops] == [
        ("forward", each, "exact"),
        ("backward", 2 * each, "upper bound"),
    ]
    assert microseconds(profile["my range"].forward.kernel_seconds) == 10


def test_kernels_alone_say_what_is_missing_in_one_line(tmp_path):
    trace = Trace(device="")
    trace.kernel(GEMM, 5, 10, trace.launch(0, name="hipExtModuleLaunchKernel"))
    profile = trace.load(tmp_path)
    assert (profile.total.forward.macs, profile.step_times, profile.environment.device_name) == (
        None,
    ) * 3
    assert profile.notes == (
        "The trace has no ops, counts, modules or steps: give torch.profiler ProfilerActivity.CPU, "
        "record_shapes=True, with_stack=True and a schedule.",
    )


def test_the_ranks_of_a_job_merge_and_the_late_one_is_found(tmp_path):
    paths = []
    for rank, work in enumerate((1000, 3000)):
        trace = Trace(rank=rank)
        trace.steps(0, 3200)
        trace.module("Linear_0", 0, 5)
        trace.run("aten::mm", 0, 5, work, [8, 8], [8, 8])
        trace.all_reduce(10, 5 + work, 3100 - work)
        paths.append(trace.save(tmp_path, f"rank{rank}.json"))
    job = flopsx.merge(paths)
    assert (job.total.forward.macs, job.total.params, job.trace.kernels) == (1024, None, 4)
    assert [(each.rank, each.module) for each in job.job.stragglers] == [(1, "")]
    assert (job.collectives[0].calls, job.collectives[0].bytes) == (2, 8000)
    with pytest.raises(ValueError, match=r"rank0\.json"):
        flopsx.merge([paths[0], paths[0]])


def test_with_gloo_the_wait_lasts_until_the_transfer_ends(tmp_path):
    def rank(number, work):
        trace = Trace(device=None, rank=number)
        trace.steps(0, 1000)
        trace.module("Linear_0", 0, 950)
        trace.op("aten::mm", 0, work, [8, 8], [8, 8])
        listed = {"Input Dims": [[[100]]], "Input type": ["TensorList"]}
        trace.op("c10d::allreduce_", work, 10, args=listed)
        trace.op("gloo:all_reduce", work + 10, 890 - work, [100], dtype="float", thread=5)
        trace.op("aten::relu", 910, 10, [100])
        return trace.load(tmp_path)

    early, late = rank(0, 200), rank(1, 800)
    assert [microseconds(each.collectives[0].wait_seconds) for each in (early, late)] == [700, 100]
    assert (early.collectives[0].bytes, microseconds(early[""].forward.seconds)) == (400, 950)
    assert [each.rank for each in flopsx.merge([early, late]).job.stragglers] == [1]


def test_fsdps_last_reduction_is_part_of_backward(tmp_path):
    trace = backward_on_its_own_thread()
    trace.range("FSDP::root_post_backward_callback", 300, 20)
    trace.all_reduce(305, 320, 10)
    trace.range("Optimizer.step#SGD.step", 400, 20)
    assert [row.phase for row in trace.load(tmp_path).collectives] == ["backward"]


def test_a_sparse_product_is_not_counted_as_dense(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 10, [4, 8], [8, 2], args={"Input Strides": [[], [2, 1]]})
    profile = trace.load(tmp_path)
    assert (profile.total.forward.macs, profile.analysis.is_lower_bound) == (0, True)
