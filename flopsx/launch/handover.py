"""The private folder in which the agents of a job hand their profiles over to the launcher."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from flopsx.options import StepOn
from flopsx.result.parts.hang import RankState
from flopsx.result.ranks import Rank


@dataclass(frozen=True)
class Settings:
    """What the launcher tells the agents. `options` are the arguments of `Options`."""

    options: dict[str, Any]
    steps: int | None
    step_on: StepOn
    save_every: float | None


@dataclass(frozen=True)
class Status:
    """An agent's heartbeat. Times are seconds since 1970.

    `saved` is when it last handed over a profile, and `stuck` is set while it makes no progress.
    `local_size` is the number of the job's ranks on this node.
    """

    pid: int
    started: float
    updated: float
    saved: float | None = None
    is_final: bool = False
    rank: Rank | None = None
    local_size: int | None = None
    hang_after: float | None = None
    stuck: RankState | None = None


class Handover:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def write_settings(self, settings: Settings) -> None:
        self._write("settings", msgspec.msgpack.encode(settings))

    def settings(self) -> Settings:
        return msgspec.msgpack.decode((self.folder / "settings").read_bytes(), type=Settings)

    def request(self, now: float) -> None:
        """Ask every agent for a profile from after this time."""
        self._write("request", repr(now).encode())

    def requested(self) -> float:
        return float((self.folder / "request").read_bytes())

    def profile_of(self, pid: int) -> Path:
        return self.folder / f"{pid}.json"

    def write_profile(self, pid: int, text: str) -> None:
        self._write(self.profile_of(pid).name, text.encode())

    def write_status(self, status: Status) -> None:
        self._write(f"{status.pid}.status", msgspec.msgpack.encode(status))

    def statuses(self) -> list[Status]:
        files = self.folder.glob("*.status")
        found = (msgspec.msgpack.decode(each.read_bytes(), type=Status) for each in files)
        return sorted(found, key=lambda each: (each.started, each.pid))

    def _write(self, name: str, data: bytes) -> None:
        draft = self.folder / f"{name}.draft"
        draft.write_bytes(data)
        os.replace(draft, self.folder / name)
