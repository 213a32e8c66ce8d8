"""The files of a trainer's callback. The ranks meet in their folder, and never communicate."""

import contextlib
import os
import time

from flopsx.capture.warning import warn
from flopsx.facade import Profile, merge
from flopsx.reports.formats.console import tell
from flopsx.reports.formats.files import path_of_rank
from flopsx.reports.summary.hang import describe_hang
from flopsx.result.ranks import Rank
from flopsx.storage.files import PathLike

_PROFILE = "flopsx.json"
_FILES = (_PROFILE, "flopsx.html", "flopsx.txt")
_TRACE = "flopsx.trace.json"
# How long to wait for the other ranks' files, at the end of training and after a hang or an error.
_END_SECONDS, _FAULT_SECONDS = 20.0, 4.0


class JobFiles:
    def __init__(self, directory: PathLike) -> None:
        self._directory = directory
        self._has_told = False
        self._since = time.time()

    def write(self, profile: Profile, rank: int | None = None) -> None:
        os.makedirs(self._directory, exist_ok=True)
        for name in (*_FILES, _TRACE) if profile.timelines else _FILES:
            profile.save(self._path(name, rank))

    def write_job(self, own: Profile, has_failed: bool) -> None:
        """Every rank calls this at the end, and the first one writes the job's files."""
        if own.rank is None or own.rank.world_size == 1:
            return self.write(own)
        self._write_own(own, own.rank.number)
        if own.rank.number == 0:
            ranks = self._await(own.rank, _FAULT_SECONDS if has_failed else _END_SECONDS)
            self.write(self._merged(own, ranks))

    def write_state(self, own: Profile) -> None:
        """Write the files during a hang, or after it. The lowest rank that does names the cause."""
        if own.rank is None or own.rank.world_size == 1:
            return self._report(own)
        self._write_own(own, own.rank.number)
        ranks = self._await(own.rank, _FAULT_SECONDS)
        self._since = time.time()
        if own.rank.number == min(ranks, default=own.rank.number):
            self._report(self._merged(own, ranks))

    def _report(self, profile: Profile) -> None:
        if profile.hang or self._has_told:
            self.write(profile)
            hang = profile.hang
            tell(describe_hang(hang) if hang else "the job is making progress again")
            self._has_told = hang is not None

    def _path(self, name: str, rank: int | None) -> str:
        return os.path.join(self._directory, name if rank is None else path_of_rank(name, rank))

    def _write_own(self, own: Profile, rank: int) -> None:
        os.makedirs(self._directory, exist_ok=True)
        own.save(self._path(_PROFILE, rank))

    def _await(self, own: Rank, seconds: float) -> list[int]:
        """Return the ranks that have written their file since the last files, or the start."""
        # The file server's clock may differ from this machine's.
        offset = os.path.getmtime(self._path(_PROFILE, own.number)) - time.time()
        since, deadline = self._since + offset, time.monotonic() + seconds
        missing = set(range(own.world_size)) - {own.number}
        while True:
            for rank in list(missing):
                with contextlib.suppress(FileNotFoundError):
                    if os.path.getmtime(self._path(_PROFILE, rank)) >= since:
                        missing.remove(rank)
            if not missing or time.monotonic() > deadline:
                return sorted(set(range(own.world_size)) - missing)
            time.sleep(0.1)

    def _merged(self, own: Profile, ranks: list[int]) -> Profile:
        try:
            return merge([self._path(_PROFILE, rank) for rank in ranks], partial=True)
        except ValueError as error:
            warn(f"the report has only this rank, since the ranks could not be merged: {error}")
            return own
