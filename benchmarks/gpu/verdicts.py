"""Holds the figures against the targets, in Markdown."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.gpu.class_times import UNLINKED
from benchmarks.gpu.trial import AGAIN, Figures, stopped
from benchmarks.gpu.worker import EVENT_HOOKS, EVENTS, KERNELS, TORCH_PROFILER, WAITING_HOOKS
from benchmarks.gpu.workloads import WORKLOADS

SOURCES = (EVENTS, KERNELS)
TIMES, SLOWDOWN = "class times", "slowdown"

_TOLERANCE = 0.03
_COMPUTE_BOUND, _LAUNCH_BOUND, _STOPPED = 1.02, 1.15, 1.02


class Verdict(NamedTuple):
    """A figure that was not measured has not met its target."""

    source: str
    target: str
    subject: str
    is_met: bool


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _head(*cells: str) -> list[str]:
    return ["", _row(*cells), "|---" * len(cells) + "|"]


def _word(is_met: bool) -> str:
    return "pass" if is_met else "MISS"


class ResultTables:
    def __init__(self, figures: Figures) -> None:
        self.verdicts: list[Verdict] = []
        self._figures = figures
        self.text = "\n".join([*self._title(), *self._slowdowns(), *self._times(), *self._notes()])

    def _judge(self, source: str, target: str, subject: str, is_met: bool) -> str:
        self.verdicts.append(Verdict(source, target, subject, is_met))
        return _word(is_met)

    def _by_class(self, observer: str, only_forward: bool = False) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for kind, is_forward, each in self._figures.times.get(observer, ()):
            seconds[kind] += each if is_forward or not only_forward else 0
        return seconds

    def _title(self) -> Iterator[str]:
        figures = self._figures
        yield f"\n## {figures.workload} on {figures.device or 'no device'}"
        if figures.parameters and figures.step_seconds:
            busy = self._by_class(TORCH_PROFILER).total() / figures.step_seconds
            yield (
                f"\n{figures.parameters:,} parameters, and {figures.step_seconds * 1e3:.1f} ms a "
                f"step. By torch.profiler, kernels run for {busy:.0%} of that."
            )

    def _slowdowns(self) -> Iterator[str]:
        ratios = self._figures.ratios
        medians = {name: statistics.median(each) for name, each in ratios.items()}
        is_launch_bound = WORKLOADS[self._figures.workload].is_launch_bound

        def row(name: str, *verdict: str) -> str:
            if name not in ratios:
                return _row(name, "not measured", "", "", *verdict)
            low, _, high = statistics.quantiles(ratios[name])
            spread = f"{low:.3f} to {high:.3f}"
            return _row(name, f"{medians[name]:.3f}", spread, str(len(ratios[name])), *verdict)

        def judged(source: str, name: str, target: str, limit: float | None) -> str:
            is_met = limit is not None and name in medians and medians[name] <= limit
            return row(name, target, self._judge(source, SLOWDOWN, f"{name}: {target}", is_met))

        yield from _head("observer", "slowdown", "middle half", "pairs", "target", "")
        for source in SOURCES:
            limit = _LAUNCH_BOUND if is_launch_bound else _COMPUTE_BOUND
            yield judged(source, source, str(limit), limit)
            if is_launch_bound:
                half = (1 + medians[TORCH_PROFILER]) / 2 if TORCH_PROFILER in medians else None
                yield judged(source, source, "under half of what torch.profiler adds", half)
            yield judged(source, stopped(source), str(_STOPPED), _STOPPED)
        for peer in (TORCH_PROFILER, EVENT_HOOKS, WAITING_HOOKS):
            yield row(peer, "", "")

    def _times(self) -> Iterator[str]:
        reference = self._by_class(TORCH_PROFILER)
        if not reference:
            for source in SOURCES:
                self._judge(source, TIMES, "no reference", False)
            yield "\nClass times were not compared, since torch.profiler gave none: MISS."
            return

        def ratio(observer: str, kind: str, only_forward: bool = False) -> str:
            if observer not in self._figures.times:
                return "not measured"
            ours = self._by_class(observer, only_forward)[kind]
            theirs = self._by_class(TORCH_PROFILER, only_forward)[kind]
            return f"{ours / theirs:.3f}" if theirs else f"{ours * 1e3:.3f} ms" if ours else ""

        def judged(source: str, kind: str) -> str:
            error = abs(self._by_class(source)[kind] - reference[kind])
            is_met = source in self._figures.times and error <= _TOLERANCE * reference[kind]
            word = "" if kind == UNLINKED else self._judge(source, TIMES, kind, is_met)
            return f"{ratio(source, kind)} {word}".strip()

        yield (
            f"\nEach class's own time over torch.profiler's kernel time. The target is "
            f"{1 - _TOLERANCE} to {1 + _TOLERANCE}. Hooks are compared in the forward pass alone."
        )
        hooks = (EVENT_HOOKS, WAITING_HOOKS)
        yield from _head("class", "torch.profiler, ms", AGAIN, *SOURCES, *hooks)
        # A class in which only flopsx finds kernels is a miss too.
        extra = {kind for kind, seconds in self._by_class(KERNELS).items() if seconds}
        for kind in sorted({*reference, *extra}, key=lambda each: (-reference[each], each)):
            yield _row(
                kind,
                f"{reference[kind] * 1e3:.3f}",
                ratio(AGAIN, kind),
                *(judged(source, kind) for source in SOURCES),
                *("" if kind[0] == "(" else ratio(each, kind, True) for each in hooks),
            )

    def _notes(self) -> Iterator[str]:
        notes = (note for each in self._figures.notes.values() for note in each)
        yield from (f"\nNote: {note}" for note in dict.fromkeys(notes))
        for name, error in self._figures.failures.items():
            yield f"\nFAILED, {name}:\n```\n{error.strip()}\n```"


def summary(verdicts: list[Verdict]) -> str:
    lines = ["\n## Targets met", *_head("source", TIMES, SLOWDOWN)]
    for source in SOURCES:
        cells = []
        for target in (TIMES, SLOWDOWN):
            met = [each.is_met for each in verdicts if each[:2] == (source, target)]
            cells.append(f"{sum(met)} of {len(met)}, {_word(bool(met) and all(met))}")
        lines.append(_row(source, *cells))
    return "\n".join(lines)


def passes(verdicts: list[Verdict]) -> bool:
    """Events measure the stream, which is not expected to give the time of kernels."""
    return all(each.is_met for each in verdicts if each[:2] != (EVENTS, TIMES))
