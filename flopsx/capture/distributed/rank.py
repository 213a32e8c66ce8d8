"""This process's part in a distributed job. Nothing here communicates."""

import hashlib
import os
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from flopsx.capture.compile.uncompiled import passes_through
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.patches import Method, Patch
from flopsx.result.ranks import Rank

if TYPE_CHECKING:
    from flopsx.capture._native import Recording

# Launchers give every rank of a job the same values of these.
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")

_SELDOM = 16


class Ranks(Probe):
    """Finds the rank and its pipeline stages."""

    def __init__(self, recording: "Recording") -> None:
        super().__init__(recording)
        self._turns = 0
        self._place: tuple[int, int] | None = None
        self._stages: set[int] = set()

    def patches(self) -> list[Patch]:
        stage = ("torch.distributed.pipelining.stage", "_PipelineStageBase")
        return [Patch(*stage, "forward_one_chunk", self._forward)]

    def start(self) -> None:
        self.look()
        super().start()

    def stop(self) -> None:
        super().stop()
        self.look()

    def look_now_and_then(self) -> None:
        """The process group may be gone when the result is asked for, but asking torch is slow."""
        self._turns += 1
        if self._turns < _SELDOM or self._turns % _SELDOM == 0:
            self.look()

    def look(self) -> None:
        if self._place is None and dist.is_available() and dist.is_initialized():
            self._place = dist.get_rank(), dist.get_world_size()

    def rank(self) -> Rank | None:
        self.look()
        place = self._place or _place_from_launcher()
        return place and Rank(*place, _job_id(), tuple(sorted(self._stages)))

    @passes_through
    def _forward(self, forward: Method, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stages.add(getattr(stage, "stage_index", 0))
        return forward(stage, *args, **kwargs)


def _place_from_launcher() -> tuple[int, int] | None:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    known = rank.isdecimal() and size.isdecimal() and int(rank) < int(size)
    return (int(rank), int(size)) if known else None


def _job_id() -> str:
    """A digest, so that a shared profile gives away no names or ports."""
    parts = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        # torchrun makes a new folder for each attempt, which on one node all ranks share.
        parts.append(str(PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent))
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()[:12]
