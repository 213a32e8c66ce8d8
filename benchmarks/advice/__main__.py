"""Prints what each finding promised, beside what following its advice gained.

A job is profiled as `flopsx run` would. Its gain is the time saved for the same work, or the part
of the peak memory saved. Times are from unprofiled runs, as the median of three pairs.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import distributed as dist

import flopsx
from benchmarks.advice import loops, models  # noqa: F401 (they add their cases)
from benchmarks.advice.case import CASES, Case, Job
from benchmarks.advice.healthy import HEALTHY
from flopsx.capture.steps.sources.finder import StepFinder
from flopsx.facade import public
from flopsx.options import Options

PAIRS = 3
LEAST_SHARE_THAT_PAYS = 0.9


def profile_of(job: Job, follows: bool, memory: bool = False) -> flopsx.Profile:
    finder = StepFinder(Options(lines=True, memory=memory), None, "auto", lambda: None)
    finder.start()
    try:
        job(follows, lambda work: None)
    finally:
        profile = finder.finish()
    return public(profile)


def seconds_for_its_work(case: Case, follows: bool) -> float:
    marks = [(time.perf_counter(), 0.0)]
    case.job(follows, lambda work: marks.append((time.perf_counter(), work)))
    timed = marks[case.first_step :]
    return (timed[-1][0] - timed[0][0]) / sum(work for _, work in timed[1:])


def run_rank(name: str, rank: int, folder: str) -> float:
    """Saves the profile, and returns the gain."""
    case = CASES[name]
    if case.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", None, case.ranks, rank)
    before = profile_of(case.job, False, case.is_about_memory)
    (before.with_peaks(case.peaks) if case.peaks else before).save(f"{folder}/{rank}.json")
    if before.memory and (after := profile_of(case.job, True, memory=True).memory):
        return 1 - after.peak_bytes / before.memory.peak_bytes
    pairs = ([seconds_for_its_work(case, each) for each in (False, True)] for _ in range(PAIRS))
    return 1 - statistics.median(after / plain for plain, after in pairs)


def in_processes(function: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(arguments[0]), context) as pool:
        return list(pool.map(function, *arguments))


def pays(name: str, is_verbose: bool) -> bool:
    case, ranks = CASES[name], range(CASES[name].ranks)
    with tempfile.TemporaryDirectory() as folder:
        gain = min(in_processes(run_rank, [name] * len(ranks), list(ranks), [folder] * len(ranks)))
        paths = [f"{folder}/{rank}.json" for rank in ranks]
        profile = flopsx.merge(paths) if len(paths) > 1 else flopsx.load(paths[0])
    findings = profile.analysis.findings
    found = next((each for each in findings if case.advice in each.text), None)
    has_paid = found is not None and gain >= found.share / 2
    promise = f"{found.kind} | {found.share:.0%}" if found else "none |"
    print(f"| {name.replace('_', ' ')} | {promise} | {gain:.0%} | {'yes' if has_paid else 'no'} |")
    for each in findings if is_verbose else ():
        print(f"    {each.text}")
    return has_paid


def texts_of(job: Job) -> list[str]:
    return [each.text for each in profile_of(job, False).analysis.findings]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("-v", "--verbose", action="store_true", help="print the findings too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Job | Finding | Promised | Gained | Pays |\n|---|---|--:|--:|---|", flush=True)
    paid = [pays(name, options.verbose) for name in options.cases or CASES]
    print(f"{sum(paid)} of {len(paid)} gained at least half of what was promised.")
    healthy = [] if options.cases else HEALTHY
    wrong = [(job, text) for job in healthy for text in in_processes(texts_of, [job])[0]]
    for job, text in wrong:
        print(f"The healthy job {job.__name__} has a finding: {text}")
    return int(sum(paid) < LEAST_SHARE_THAT_PAYS * len(paid) or bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
