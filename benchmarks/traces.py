"""Times the reading of each trace in a folder, beside HolisticTraceAnalysis (HTA).

Each reading runs in a new process, and the two tools take turns. flopsx loads the trace and renders
its report. HTA loads it, and works out its temporal, kernel and overlap breakdowns. If the folder
has an expected.json, flopsx's figures are checked against it.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import flopsx

_FLOPSX = """
import sys, time, flopsx, flopsx.loading
if sys.argv[2] == "times":
    sys.modules["torch"] = None
else:
    import flopsx.traces.counts.rules
start = time.perf_counter()
flopsx.load(sys.argv[1]).report()
print(time.perf_counter() - start)
"""
_HTA = """
import os, sys, time
from hta.trace_analysis import TraceAnalysis
start = time.perf_counter()
folder, name = os.path.split(sys.argv[1])
analysis = TraceAnalysis({0: name}, folder, include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
print(time.perf_counter() - start)
"""
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_RISING = ("correlation", "External id", "Sequence number")


class Reading(NamedTuple):
    """The seconds of the whole process, those after its imports, and its peak memory."""

    seconds: float
    working_seconds: float
    peak_bytes: int


def read(python: str, program: str, *arguments: object) -> Reading | None:
    """Returns None if the tool fails on the trace."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        command = [python, "-c", program, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        lines = output.read().split()
    return None if child.returncode else Reading(seconds, float(lines[-1]), usage.ru_maxrss * 1024)


def mismatches(path: Path, expected: dict[str, Any]) -> list[str]:
    profile = flopsx.load(path)
    assert profile.trace is not None
    products = [op for op in profile.ops if op.name in _PRODUCTS and op.macs is not None]
    copies = profile.trace.copy_seconds
    found = {
        "device": profile.environment.device_name,
        "kernels": profile.trace.kernels,
        "kernel_seconds": sum(op.kernel_seconds or 0.0 for op in profile.ops) - copies,
        "nccl_seconds": sum(row.kernel_seconds or 0.0 for row in profile.collectives),
        "profiler_steps": profile.steps if profile.trace.has_steps else 0,
        "matmul_events": sum(op.calls for op in products) if products else None,
        "matmul_macs": sum(op.macs or 0 for op in products) if products else None,
    }
    rounded = {key: round(each, 9) if type(each) is float else each for key, each in found.items()}
    return [
        f"{key} {each} != {expected[key]}" for key, each in rounded.items() if each != expected[key]
    ]


def repeat(source: Path, target: Path, size: float) -> None:
    """Writes a trace of `size` bytes without spaces, from copies of the source's events."""
    with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
        trace = json.load(file)
    events = [each for each in trace.pop("traceEvents") if each["ph"] != "M"]
    span = max(each["ts"] + each.get("dur", 0) for each in events) - min(e["ts"] for e in events)
    with target.open("w") as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [{}')
        while file.tell() < size:
            file.write("," + json.dumps(events, separators=(",", ":"))[1:-1])
            for each in events:
                each["ts"] += span
                for key in each.get("args", {}).keys() & _RISING:
                    each["args"][key] += 10**7
        file.write("]}")


def compare(path: Path, peer: str | None, repeats: int) -> str:
    tools = [(sys.executable, _FLOPSX, path, mode) for mode in ("counts", "times")]
    tools += [(peer, _HTA, path)] if peer else []
    rounds = [[read(*tool) for tool in tools] for _ in range(repeats)]
    cells = []
    for readings in zip(*rounds, strict=True):
        if None in readings:
            cells.append("fails")
            continue
        seconds, working, peak = map(statistics.median, zip(*readings, strict=True))
        cells.append(f"{seconds:.1f} s ({working:.2f} s), {peak / 1e6:,.0f} MB")
    if peer and all(map(all, rounds)):
        for ours in (0, 1):
            pairs = [(each[-1], each[ours]) for each in rounds]
            whole, working = (statistics.median(a[at] / b[at] for a, b in pairs) for at in (0, 1))
            cells.append(f"{whole:.1f}× ({working:.1f}×)")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hta", metavar="PYTHON", help="an interpreter that has HTA installed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the names of the traces to read")
    parser.add_argument("--megabytes", type=float, help="repeat each trace's events to this size")
    options = parser.parse_args()
    folder, listed = options.folder.resolve(), options.folder / "expected.json"
    found = (each for each in folder.rglob("*.json*") if options.only in each.name)
    paths = sorted(each for each in found if each.name != listed.name)
    titles = ["trace", "flopsx", "flopsx without torch"]
    titles += ["HTA", "HTA / flopsx", "HTA / without torch"] if options.hta else []
    print("Each cell has the whole process, and in parentheses the part after the imports.\n")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            used = path
            if options.megabytes:
                # In a child, since a reader's peak memory would start from this process's own.
                used = Path(scratch, "trace.json")
                arguments = path, used, options.megabytes * 1e6
                (writer := multiprocessing.Process(target=repeat, args=arguments)).start()
                writer.join()
            cells = compare(used, options.hta, options.repeats)
        print(f"| {path.relative_to(folder)} | {cells} |", flush=True)
    if listed.exists():
        expected = json.loads(listed.read_text())["traces"]
        known = [each for each in paths if str(each.relative_to(folder)) in expected]
        faults = [
            f"{each.name}: {fault}"
            for each in known
            for fault in mismatches(each, expected[str(each.relative_to(folder))])
        ]
        if faults:
            sys.exit("\n".join(faults))
        print(f"\nThe figures of {len(known)} traces equal those in {listed.name}.")


if __name__ == "__main__":
    main()
