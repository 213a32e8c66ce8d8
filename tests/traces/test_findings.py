"""What a report says of a GPU run. Each case is one in which a real trace got a false finding."""

from tests.helpers import report_text
from tests.traces.written import ADD, GEMM, Trace, finding_kinds

LARGE = [8192, 8192], [8192, 8192]  # 1,112 µs at the peak of an H100
MI300X = "AMD Instinct MI300X"


def test_a_busy_gpu_with_fast_products_has_no_finding(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 1600, *LARGE)
    assert finding_kinds(trace.load(tmp_path)) == []


def test_a_product_is_judged_by_what_the_card_can_reach(tmp_path):
    def findings(microseconds):
        trace = Trace(MI300X)
        trace.run("aten::mm", 0, 5, microseconds, *LARGE)
        return finding_kinds(trace.load(tmp_path))

    assert (findings(2000), findings(4000)) == ([], ["roofline"])  # 42% and 21% of its peak


def test_a_collective_is_neither_an_op_to_fuse_nor_a_wait_of_the_host(tmp_path):
    trace = Trace(rank=0)
    trace.run("aten::mm", 0, 5, 1600, *LARGE)
    trace.all_reduce(10, 1605, 1000, elements=10**6)
    (finding,) = trace.load(tmp_path).analysis.findings
    assert (finding.kind, round(finding.share * 2605)) == ("communication", 1000)
    assert "4 GB/s of buffers, where the card's link can carry 450 GB/s" in finding.text
    assert "outside any module" not in finding.text


def test_a_hidden_collective_costs_nothing(tmp_path):
    trace = Trace(rank=0)
    trace.run("aten::mm", 0, 5, 1600, *LARGE)
    trace.all_reduce(10, 20, 1500)
    assert finding_kinds(trace.load(tmp_path)) == []


def test_a_librarys_own_all_reduce_is_communication(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 1600, *LARGE)
    trace.run("symm_mem::one_shot_all_reduce", 10, 1605, 1000, [64], kernel="one_shot")
    assert finding_kinds(trace.load(tmp_path)) == ["communication"]


def test_products_that_were_not_counted_are_not_called_other_ops(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 5, [8, 8], [8, 8])
    trace.kernel(GEMM, 10, 5000, trace.launch(5, name="cudaGraphLaunch"))
    profile = trace.load(tmp_path)
    assert finding_kinds(profile) == []
    assert "the MFU is not known" in report_text(profile)
    assert "Kernel time: 100% matrix products." in report_text(profile)


def test_a_gpu_that_waits_is_found_without_modules(tmp_path):
    trace = Trace()
    trace.range("decode", 0, 5000)
    for at in range(0, 5000, 50):
        trace.run("aten::add", at, at + 5, 4, kernel=ADD)
    (finding,) = trace.load(tmp_path).analysis.findings
    assert (finding.kind, finding.region, round(finding.share, 2)) == ("host", "decode", 0.92)
    assert "100 op calls, of 4.0 us on average" in finding.text
    assert "overhead of torch.profiler" in finding.text


def test_a_slow_op_on_the_cpu_is_named_but_has_no_kernel_time(tmp_path):
    trace = Trace()
    trace.op("aten::normal_", 0, 5000)
    trace.run("aten::add", 5000, 5005, 5, kernel=ADD)
    profile = trace.load(tmp_path)
    assert "aten::normal_ runs on the CPU meanwhile" in profile.analysis.findings[0].text
    assert [(op.device, op.seconds) for op in profile.ops] == [("cpu", 0), ("cuda", 5e-6)]


def test_a_long_kernel_is_not_bound_by_the_host(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 5, 5000, *LARGE)
    trace.run("aten::add", 20_000, 20_005, 2, [8], [8], args={}, kernel=ADD)
    profile = trace.load(tmp_path)
    assert [profile.analysis.bound(op) for op in profile.ops] == ["compute", "host"]


def test_loading_costs_only_what_the_gpu_waits(tmp_path):
    def findings(kernel_start):
        trace = Trace()
        trace.run("aten::mm", 0, 5, 1600, *LARGE)
        trace.range(
            "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 5, kernel_start - 15
        )
        trace.run("aten::mm", kernel_start - 5, kernel_start, 1600, *LARGE)
        return finding_kinds(trace.load(tmp_path))

    assert (findings(1605), findings(4000)) == ([], ["loading"])


def test_work_that_was_cut_from_the_start_is_a_backlog_too(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 8000, 1600, *LARGE)
    profile = trace.load(tmp_path)
    assert (finding_kinds(profile), profile.total.all_phases.device_wait_seconds) == ([], 0)
    assert "busy for 1.60ms (100%)" in report_text(profile)


def test_an_op_that_two_classes_share_hides_neither(tmp_path):
    trace = Trace()
    trace.run("aten::mm", 0, 0, 1400, *LARGE)
    works = [
        ("Norm", "mul", 170),
        ("Norm", "pow", 170),
        ("Rotary", "mul", 100),
        ("Rotary", "neg", 160),
    ]
    start = 1400
    for at, (kind, op, duration) in enumerate(works, 1):
        trace.module(f"{kind}_0", 10 * at, 8)
        trace.run(f"aten::{op}", 10 * at, start, duration, kernel=ADD)
        start += duration
    (finding,) = trace.load(tmp_path).analysis.findings
    assert (finding.type, round(finding.share, 2)) == ("Norm", 0.17)


def test_recomputation_without_counts_has_no_share_of_the_macs(tmp_path):
    trace = Trace()
    trace.node("MmBackward0", 0, 50, 7, thread=1)
    trace.run("aten::mm", 5, 10, 500, args={"Sequence number": 3})
    trace.run("aten::mm", 20, 510, 490)
    (finding,) = trace.load(tmp_path).analysis.findings
    assert finding.text.startswith("Recomputation takes 50% of the time (500 us). If memory")
