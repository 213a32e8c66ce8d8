"""Prints the errors of predictions on the kernels and runs that no constant was fitted to."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.plans import generation, kernels
from benchmarks.plans.fit import CARDS, SHORT_PRODUCT, average
from benchmarks.plans.runs import PLAYBOOK, SOURCES, Run, planned, runner_of, runs
from flopsx.analysis.prediction.capacity import needed_by
from flopsx.analysis.prediction.step import Estimate
from flopsx.hardware.traits import fitted
from flopsx.planning.estimates import Estimator
from flopsx.planning.request import check
from flopsx.result.grouping import grouped

_GIB = 2**30


class Outcome(NamedTuple):
    run: Run
    step: Estimate
    peak_bytes: int
    fits: bool

    @property
    def error(self) -> float:
        return self.step.seconds / self.run.row["step_seconds"] - 1


def _cells(errors: Iterable[float]) -> str:
    sizes = np.abs(list(errors))
    return " | ".join(f"{each:.1%}" for each in np.quantile(sizes, [0.5, 0.9]))


def _print_kernels(folder: Path) -> None:
    print("| kernels | held out | median | p90 | unknown card: median | p90 |")
    print("|---|--:|--:|--:|--:|--:|")
    held = (each for each in kernels.samples(folder) if not each.is_fitted)
    kept = (n for n in held if "product" not in n.kind or n.seconds > SHORT_PRODUCT)
    others = {card: average([fitted(n) for n in CARDS if n != card]) for card in CARDS}
    for kind, samples in grouped(kept, lambda each: each.kind).items():
        own = (kernels.predicted(each) / each.seconds - 1 for each in samples)
        unknown = (
            kernels.predicted(each, others.get(each.card, others["B200"])) / each.seconds - 1
            for each in samples
        )
        print(f"| {kind} | {len(samples):,} | {_cells(own)} | {_cells(unknown)} |")


def _in_full(chosen: Iterable[Run]) -> Iterator[Outcome]:
    for run in chosen:
        profile = planned(run).with_peaks(run.card)
        fits = needed_by(profile) <= profile.hardware.memory_bytes
        yield Outcome(run, profile.analysis.prediction.step, profile.memory.peak_bytes, fits)


def _estimated(chosen: Iterable[Run]) -> Iterator[Outcome]:
    """Estimates as a search does, since full plans of so many layouts take half an hour."""
    for alike in grouped(chosen, lambda run: run.request.name).values():
        first = alike[0]
        estimator = Estimator(runner_of(first), first.request, first.card)
        for run in alike:
            try:
                check(run.request)
                found = estimator.estimate(run.request)
            except ValueError:
                continue
            fits = found.needed_bytes <= estimator.hardware.memory_bytes
            yield Outcome(run, found.step, found.peak_bytes, fits)


def _print_runs(title: str, outcomes: Sequence[Outcome]) -> None:
    inside = [n.step.low <= n.run.row["step_seconds"] <= n.step.high for n in outcomes]
    sized = [each for each in outcomes if each.run.row["peak_memory_gib"]]
    memory = [each.peak_bytes / _GIB / each.run.row["peak_memory_gib"] - 1 for each in sized]
    print(
        f"| {title} | {len(outcomes):,} | {_cells(each.error for each in outcomes)} | "
        f"{np.mean(inside):.0%} | {len(sized):,} | {_cells(memory)} | "
        f"{sum(not each.fits for each in outcomes)} |"
    )


def _print_choices(outcomes: Sequence[Outcome], fewest: int) -> None:
    """Compares the measured speed of the layout that is predicted fastest with the best one's."""

    def speed(each: Outcome) -> float:
        return float(each.run.row["tokens_per_second_per_gpu"])

    losses = []
    for alike in grouped(outcomes, lambda n: (n.run.row["model"], n.run.row["gpus"])).values():
        if len(fitting := [each for each in alike if each.fits]) >= fewest:
            chosen = max(fitting, key=lambda each: speed(each) / (1 + each.error))
            losses.append(1 - speed(chosen) / max(map(speed, alike)))
    print(
        f"In {len(losses)} searches among {fewest} or more layouts, the first choice was slower "
        f"than the best by {np.median(losses):.1%} in the median, and by at most {max(losses):.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has kernels/ and runs/")
    parser.add_argument("--only", choices=("kernels", "generation", "runs", PLAYBOOK))
    options = parser.parse_args()
    if options.only in (None, "kernels"):
        _print_kernels(options.data)
    if options.only in (None, "generation"):
        generation.compare()
    if options.only in ("kernels", "generation"):
        return
    times, memory = "time: median | p90 | in the range", "with memory | median | p90"
    print(f"\n| runs | held out | {times} | {memory} | said not to fit |")
    print(f"|---{'|--:' * 8}|")
    ran = {n: [r for r in runs(options.data, n) if r.row["status"] == "ok"] for n in SOURCES}
    if options.only != PLAYBOOK:
        chosen = [run for n in SOURCES if n != PLAYBOOK for run in ran[n] if run.is_held_out]
        _print_runs("language models", list(_in_full(chosen)))
    if options.only != "runs":
        outcomes = list(_estimated(ran[PLAYBOOK]))
        held = [each for each in outcomes if each.run.is_held_out]
        _print_runs("Playbook", held)
        _print_runs("Playbook, in one node", [n for n in held if n.run.request.gpus <= 8])
        _print_runs("Playbook, no pipeline", [n for n in held if n.run.request.pp == 1])
        print(f"\n{len(outcomes):,} of the Playbook's {len(ran[PLAYBOOK]):,} runs were planned.")
        for fewest in (2, 10):
            _print_choices(outcomes, fewest)


if __name__ == "__main__":
    main()
