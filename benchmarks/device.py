"""The host's nanoseconds for each op on a device, with events and with kernel records.

The device is the tests' simulator, whose stand-ins for the runtime and CUPTI are slow. So `perf`
samples a run, and only the samples in flopsx's extension count. A real driver's time is extra.
"""

import re
import shutil
import subprocess
import sys
import tempfile

import torch
from torch import nn

import flopsx
from tests.device.simulator import Simulator

_STEPS = 1500
_HERTZ = 5000


def _run(timing: str, trains: bool) -> None:
    """Prints the number of ops. The kernels are long enough for each op to keep its event."""
    sim = Simulator("sim")
    sim.kernels_take(mm=0.05, tanh=0.05, tanh_backward=0.05)
    layers = [nn.Linear(8, 8, bias=False, device="meta") for _ in range(50)]
    for each in layers:
        each.weight = nn.Parameter(torch.empty(8, 8, device=sim.device()))
    model = nn.Sequential(*(part for each in layers for part in (each, nn.Tanh())))
    x = torch.empty(4, 8, device=sim.device())
    with flopsx.profile(model, timing=timing) as profiler, torch.set_grad_enabled(trains):
        for _ in range(_STEPS):
            output = model(x)
            if trains:
                output.backward(x)
                model.zero_grad()
            sim.idle(0)
            profiler.step()
    print(sum(op.calls for op in profiler.result().ops))


def _nanoseconds(timing: str, mode: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        data = f"{scratch}/perf.data"
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", str(_HERTZ), "-o", data]
        program = [sys.executable, "-m", "benchmarks.device", timing, mode]
        ops = int(subprocess.check_output([*record, *program]))
        report = ["perf", "report", "-i", data, "--sort", "dso", "-n", "--stdio"]
        (samples,) = re.findall(r"(\d+) +_native", subprocess.check_output(report, text=True))
    return int(samples) / _HERTZ / ops * 1e9


def main() -> None:
    if not shutil.which("perf"):
        print("\nperf is not installed, so the cost on a device is not measured.")
        return
    print("\n| source | inference, ns for each op | training, ns for each op |\n|---|---|---|")
    for timing in ("events", "kernels"):
        figures = (_nanoseconds(timing, mode) for mode in ("inference", "training"))
        print(f"| {timing} | {' | '.join(f'{each:,.0f}' for each in figures)} |")


if __name__ == "__main__":
    _run(sys.argv[1], sys.argv[2] == "training") if sys.argv[1:] else main()
