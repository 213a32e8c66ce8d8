"""Finds this process's rank in a distributed job, without communicating."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch.distributed as dist

from flopsx.capture.assemble.draft import Draft
from flopsx.capture.distributed.fingerprints import Fingerprints, fingerprints_of
from flopsx.capture.probe.base import Probe, is_sampled_step
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled
from flopsx.capture.probe.patches import Patch, followed_by
from flopsx.capture.windows.snapshots import WindowCursor
from flopsx.result.caveat import Kind
from flopsx.result.ranks import Lifetime, Rank

# Launchers give every rank of a job the same values of these.
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")

_STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")

_UNSAMPLED = Kind(
    "unsampled weights",
    "The weights could not be sampled ({subject}), so a merge may count shards as replicas.",
)


class Ranks(Probe):
    """Finds the rank, its stages and its weights. The process group may end before the result."""

    def __init__(self, context: Context) -> None:
        patch = Patch(*_STAGE, "forward_one_chunk", followed_by(self._on_forward))
        super().__init__(context, [patch])
        self._rank_and_size: tuple[int, int] | None = None
        self._lifetime: Lifetime | None = None
        self._stages: set[int] = set()
        self._fingerprints = Fingerprints(context.sites)

    def start(self) -> None:
        self._read_process_group()
        self._sample()
        super().start()

    def on_step(self, index: int, was_observed: bool) -> None:
        if is_sampled_step(index):  # asking torch is slow
            self._read_process_group()
            if self._fingerprints.has_new_sites:
                self._sample()

    def before_stop(self) -> None:
        self._read_process_group()
        self._sample()

    def snapshot(self, cursor: WindowCursor, waits: bool) -> Mapping[str, Any]:
        if waits and cursor.number is None:
            if self.context.is_running:
                self.before_stop()
            self._run_or_warn(self._fingerprints.collect)
        return {}

    def rank(self) -> Rank | None:
        self._read_process_group()
        known = self._rank_and_size or _rank_and_size_from_launcher()
        return known and Rank(*known, _job_id(), tuple(sorted(self._stages)))

    def contribute(self, draft: Draft) -> None:
        if rank := self.rank():
            draft.fields["rank"] = rank
            draft.fields["lifetime"] = self._lifetime
            if rank.world_size > 1 and not draft.is_window:
                draft.node_columns["fingerprints"] = fingerprints_of(draft.tree)

    def _sample(self) -> None:
        _, world_size = self._rank_and_size or _rank_and_size_from_launcher() or (0, 1)
        if world_size > 1:
            self._run_or_warn(lambda: self._fingerprints.sample(world_size))

    @never_compiled
    def _run_or_warn(self, function: Callable[[], None]) -> None:
        try:
            self.context.run_unprofiled(function)
        except Exception as error:
            self.problems.warn_once(_UNSAMPLED(repr(error)))

    def _read_process_group(self) -> None:
        if self._rank_and_size is None and dist.is_available() and dist.is_initialized():
            self._rank_and_size = dist.get_rank(), dist.get_world_size()
            # The ranks of a fake process group can be played one after another.
            self._lifetime = None if "fake" in dist.get_backend() else _lifetime()
        if self._lifetime and self.context.is_running:
            self._lifetime = self._lifetime._replace(ended=time.time())

    def _on_forward(self, stage: Any, /, *_: Any, **__: Any) -> None:
        self._stages.add(getattr(stage, "stage_index", 0))


def _rank_and_size_from_launcher() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    known = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return (int(rank), int(size)) if known else None


def _lifetime() -> Lifetime | None:
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        now, uptime = time.time(), time.clock_gettime(time.CLOCK_BOOTTIME)
    except (OSError, ValueError, IndexError):
        return None
    age = uptime - ticks / os.sysconf("SC_CLK_TCK")
    return Lifetime(hashlib.sha256(boot).hexdigest()[:12], now - age, now) if age > 0 else None


def _job_id() -> str:
    """Return a digest, so that a shared profile gives away no names or ports."""
    parts = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        # torchrun makes a new folder for each attempt, which on one node all ranks share.
        parts.append(str(PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent))
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()[:12]
