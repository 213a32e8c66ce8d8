"""The benchmark that drives the live profiler with a trace."""

import pytest

import flopsx
from benchmarks.replay.__main__ import event_errors, record_mismatches
from benchmarks.replay.recorded import read
from tests.traces.written import ADD, Trace


@pytest.fixture
def path(sim, tmp_path):
    """Two modules' kernels of 1,000 µs queue up behind a backlog, beside a collective."""
    trace = Trace()
    trace.kernel(ADD, 0, 500, correlation=1)
    trace.module("Linear_0", 5, 20)
    trace.run("aten::mm", 10, 500, 1000, [64, 32], [32, 16])
    trace.all_reduce(30, 1200, 2000)
    trace.module("Norm_0", 40, 20)
    trace.kernel("triton_norm", 1500, 1000, trace.launch(45, name="cuLaunchKernel"))
    with sim.side_stream():  # this restores the current stream, which a replay changes
        yield trace.save(tmp_path)


def test_kernel_records_agree_with_the_reader_and_a_difference_is_found(sim, path):
    recorded, trace = read(path), flopsx.load(path)
    assert record_mismatches(sim, recorded, trace) == []
    work = recorded.calls[0].work
    work[0] = work[0]._replace(end=work[0].end - 0.4)
    found = record_mismatches(sim, recorded, trace)
    assert [each.rpartition(": ")[2] for each in found] == ["-0.000400000 s", "-0.000100000 s"]


def test_events_time_queued_kernels_exactly(sim, path):
    assert event_errors(sim, read(path))[:5] == ["0%", "0%", "0%", "100%", "0%"]
