"""Finds the largest batch that fits, and the options that make a job fit, in few runs."""

import math
import sys
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, pairwise, takewhile

from flopsx.analysis.prediction.capacity import needed_bytes
from flopsx.facade import Profile
from flopsx.planning.editing import activation_bytes, peak_bytes
from flopsx.planning.request import USUAL_RANK, Request, options_between
from flopsx.result.parts.plan import Sizing

_MOST_GPUS = 4096
_LARGEST_BATCH = 2**24
_SHORTEST = 128


class Sizer:
    """Searches for jobs that fit. `run` profiles a job, or raises ValueError if it cannot run."""

    def __init__(self, run: Callable[[Request], Profile], capacity: int) -> None:
        self._run, self._capacity = cache(run), capacity

    def size(self, request: Request, seq: int | None) -> Sizing:
        largest = self._largest_batch(request)
        remedies = [] if largest >= request.batch else self._remedies(request, largest, seq)
        return Sizing(self._capacity, largest, tuple(options_between(request, n) for n in remedies))

    def _max_peak(self, request: Request) -> int:
        """Returns the highest peak that fits, or -1 if none does."""
        peaks, is_distributed = range(min(self._capacity, sys.maxsize)), request.gpus > 1
        return bisect(peaks, self._capacity, key=lambda n: needed_bytes(n, is_distributed)) - 1

    def _peak(self, request: Request) -> int:
        return peak_bytes(self._run(request))

    def _at_peak(self, request: Request, *kinds: str) -> int:
        memory = self._run(request).memory
        return sum(memory.by_kind[kind] for kind in kinds) if memory else 0

    def _activations(self, request: Request) -> int:
        """Returns the bytes that the forward pass keeps for the backward pass."""
        return activation_bytes(self._run(request)) if request.train else 0

    def _model_state(self, request: Request) -> int:
        """Returns the bytes that no batch size changes: weights, gradients and optimizer state."""
        memory = self._run(request).total.memory
        gradients = memory.gradient_bytes if memory else 0
        gradients = max(gradients, self._at_peak(request, "gradients"))
        return self._at_peak(request, "parameters", "optimizer") + gradients

    def _batch_dependent(self, request: Request) -> int:
        return max(
            self._activations(request), self._at_peak(request, "activations", "temporaries"), 1
        )

    def _largest_batch(self, request: Request) -> int:
        """Returns the largest batch that fits, or 0.

        The memory at each moment is linear in the batch, so the peak is convex: it lies below the
        line through two runs between them, and above that line beyond them. This bounds the answer
        from both sides. A batch of 1 is left out of the lines, since it avoids some copies.
        """
        max_peak, job = self._max_peak(request), request
        if self._model_state(request) > max_peak:
            return 0
        peaks: dict[int, int] = {}
        while True:
            peaks[job.batch] = self._peak(job)
            low = max((batch for batch in peaks if peaks[batch] <= max_peak), default=0)
            high = min(
                (batch - 1 for batch in peaks if peaks[batch] > max_peak), default=_LARGEST_BATCH
            )
            guess = job.batch + (max_peak - peaks[job.batch]) * job.batch // self._batch_dependent(
                job
            )
            for left, right in pairwise(sorted(peaks.keys() - {1})):
                if (rise := peaks[right] - peaks[left]) <= 0:
                    continue
                crossing = left + (max_peak - peaks[left]) * (right - left) // rise
                if left <= crossing < right:
                    low = max(low, crossing)
                else:
                    guess = high = min(high, max(crossing, 1))
            if low >= high:
                return low
            job = request._replace(batch=min(high, max(low + 1, guess)))

    def _remedies(self, request: Request, largest: int, seq: int | None) -> list[Request]:
        """Returns jobs that fit: by one option, or else with checkpoints or a batch of 1 too."""
        found = [request._replace(batch=largest)] if largest else []
        steps = [request]
        if request.train and not request.checkpoint:
            steps.append(request._replace(checkpoint=True))
        steps.append(steps[-1]._replace(batch=1))
        for job in dict.fromkeys(steps):
            if job is not request and not self._can_run(job):
                continue
            if job is not request and self._fits(job):
                return [job]
            if found := [*found, *self._single_options(job)]:
                return found
        last = next(
            job for job in reversed([request._replace(batch=1), *steps]) if self._can_run(job)
        )
        return list(self._shorter(last._replace(batch=1), seq))

    def _single_options(self, job: Request) -> Iterator[Request]:
        """Yields the jobs that fit with one option changed. Bounds rule some out without a run."""
        max_peak, model_state, activations = (
            self._max_peak(job),
            self._model_state(job),
            self._activations(job),
        )
        total = self._run(job).total
        tried = []
        if job.train and not job.checkpoint and model_state <= max_peak:
            tried.append(job._replace(checkpoint=True))
        if (
            job.is_mixed or (total.param_bytes or 0) > 3 * (total.params or 0)
        ) and model_state / 2 <= max_peak:
            tried.append(job._replace(dtype="bfloat16"))
        if (
            job.train
            and not job.lora
            and self._at_peak(job, "parameters") + activations <= max_peak
        ):
            tried.append(job._replace(lora=USUAL_RANK))
        if job.train and not job.fused_loss and model_state <= max_peak:
            tried.append(job._replace(fused_loss=True))
        if job.train and not job.compile and model_state <= max_peak:
            tried.append(job._replace(compile=True))
        yield from filter(self._fits, tried)
        if job.lora or not job.train:
            schemes = () if job.quantize else ("nf4",) if job.train else ("int8", "int4")
            yield from islice(filter(self._fits, (job._replace(quantize=n) for n in schemes)), 1)
        if not job.train:
            split = (job._replace(tp=job.tp * n, gpus=job.gpus * n) for n in (2, 4, 8, 16))
            yield from islice(filter(self._fits, takewhile(self._can_run, split)), 1)
        if (
            job.optimizer == "adamw"
            and self._peak(job) - self._at_peak(job, "optimizer") <= max_peak
        ):
            yield job._replace(optimizer="sgd")
        if job.train and job.layout.dp == job.gpus and job.ep == 1:
            yield from self._more_gpus(job)
        elif job.train and job.layout.replicas > 1 and not job.layout.shards_weights:
            sharded = (job._replace(shard=n) for n in ("zero1", "fsdp") if n != job.shard)
            yield from islice(filter(self._fits, sharded), 1)

    def _more_gpus(self, job: Request) -> Iterator[Request]:
        """Yields the job with FSDP on the fewest GPUs that make it fit, found by doubling."""
        alone = job._replace(gpus=1, shard=None)
        whole = self._model_state(alone)
        gradients = whole - self._at_peak(alone, "parameters", "optimizer")
        activations, known = self._activations(job), job if job.layout.shards_weights else None
        gpus = 2 * job.gpus if job.layout.shards_weights else max(2, job.gpus)
        while gpus <= _MOST_GPUS:
            more = job._replace(gpus=gpus, shard="fsdp")
            max_peak, gpus = self._max_peak(more), 2 * gpus
            least, most = (
                max(whole, whole - gradients + activations * more.gpus) / more.gpus,
                math.inf,
            )
            if known:
                saved = 1 - known.gpus / more.gpus
                most = self._peak(known) - saved * self._at_peak(known, "parameters", "optimizer")
                least = max(least, most - saved * self._at_peak(known, "gradients"))
            if least > max_peak:
                continue
            if most <= max_peak or self._fits(more):
                yield more
                return
            if not self._can_run(more):
                return
            known = more

    def _shorter(self, job: Request, seq: int | None) -> Iterator[Request]:
        while seq and seq >= 2 * _SHORTEST and self._model_state(job) < self._max_peak(job):
            job = job._replace(seq=(seq := seq // 2))
            if not self._can_run(job):
                return
            if self._fits(job):
                yield job
                return

    def _can_run(self, job: Request) -> bool:
        try:
            self._run(job)
        except ValueError:
            return False
        return True

    def _fits(self, job: Request) -> bool:
        return self._can_run(job) and self._peak(job) <= self._max_peak(job)
