"""What leaving flopsx on costs: the statistics of steps, a window, and memory over a long run."""

import argparse
import gc
import mmap
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import flopsx
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.scaling import model_of


def _share_of_step(name: str, pairs: int) -> tuple[float, float]:
    """All of step(), which has the statistics in it: its seconds, and its share of a plain step.

    Each call follows a real step, so it finds the caches as it would in a program. The difference
    of two whole runs would drown a few microseconds in noise.
    """
    workload = WORKLOADS[name]("cpu")
    profiler, calls, shares = flopsx.profile(workload.model), [], []
    for _ in range(pairs):
        workload.step()
        started = time.perf_counter()
        workload.step()
        plain = time.perf_counter() - started
        with profiler:
            for _ in range(3):
                workload.step()
                started = time.perf_counter()
                profiler.step(samples=1, tokens=8)
                seconds = time.perf_counter() - started
        calls.append(seconds)
        shares.append(seconds / plain)
    return statistics.median(calls), statistics.median(shares)


def _window_seconds(repeats: int) -> tuple[float, float]:
    """To take one, and to read it for the first time."""
    model, taking, reading = model_of(1000), [], []
    with flopsx.profile(model) as profiler:
        for _ in range(repeats):
            model(torch.ones(2, 4)).sum().backward()
            profiler.step()
            started = time.perf_counter()
            window = profiler.window()
            taken = time.perf_counter()
            assert window.total.calls == 1
            taking.append(taken - started)
            reading.append(time.perf_counter() - taken)
            del window
    return statistics.median(taking), statistics.median(reading)


def _resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _growth(steps: int) -> int:
    """After a warm-up of a tenth as many steps, with every option on."""
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    with flopsx.profile(
        model, memory=True, timeline=8, log=lambda *_: None, log_every=1000
    ) as profiler:

        def run(count: int) -> int:
            for step in range(count):
                model(x).sum().backward()
                profiler.step(samples=2)
                if step % 1000 == 0:
                    assert profiler.window().total.calls
            return _resident_bytes()

        warm = run(steps // 10)
        return run(steps) - warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| workload | step(), µs | points of slowdown |\n|---|---|---|")
    for name in ("tiny-infer", "tiny-train"):
        seconds, share = _share_of_step(name, options.pairs)
        print(f"| {name} | {seconds * 1e6:.1f} | {share * 100:.2f} |")
    gc.freeze()
    taking, reading = _window_seconds(max(3, options.pairs // 5))
    print(f"\nAt 1,000 modules, window() takes {taking * 1e3:.2f} ms.")
    print(f"Reading it for the first time takes {reading * 1e3:.0f} ms.")
    print(f"{options.steps:,} steps add {_growth(options.steps):,} bytes of resident memory.")


if __name__ == "__main__":
    main()
