"""Runs a command with an agent in each of its processes, and writes what they hand over."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flopsx.facade import Profile
from flopsx.launch import boot
from flopsx.launch.command import Command, is_alive
from flopsx.launch.handover import Handover, Settings
from flopsx.launch.jobs import Job, jobs_in
from flopsx.reports.formats import files, text
from flopsx.reports.formats.console import show, tell
from flopsx.reports.summary.hang import describe_hang
from flopsx.reports.table.view import View
from flopsx.result.parts.hang import Hang

_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 3.0  # for the agents to answer a request
_NO_MODEL = (
    "there is no profile: no process ran a model. A process is seen only if it keeps PYTHONPATH, "
    "and has flopsx in its environment"
)


@dataclass(frozen=True)
class Outputs:
    paths: Sequence[str]
    view: View
    peaks: str | None
    is_quiet: bool


class Launcher:
    def __init__(self, settings: Settings, outputs: Outputs) -> None:
        self._settings, self._outputs = settings, outputs
        self._handover = Handover(tempfile.mkdtemp(prefix="flopsx-"))
        self._written = time.time()
        self._hang: Hang | None = None
        self._has_final = self._is_ending = False
        self._complaints: set[str] = set()

    def run(self, arguments: Sequence[str]) -> int:
        """Return the command's exit status, or minus the signal that ended it."""
        handover = self._handover
        handover.write_settings(self._settings)
        handover.request(0.0)
        path = [os.path.dirname(boot.__file__), os.environ.get("PYTHONPATH")]
        variables = {
            "FLOPSX_JOB": str(handover.folder),
            "FLOPSX_PREFIX": sys.prefix,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        with contextlib.closing(Command(arguments, variables, str(handover.folder))) as command:
            while command.status is None:
                for number in command.wait(_TICK_SECONDS):
                    self._on_signal(command, number)
                self._is_ending = command.is_terminated
                if command.status is None:
                    with self._reporting_errors():
                        self._poll_jobs()
            with self._reporting_errors():
                self._ask_agents()  # some may have outlived the command
                self._deliver()
        return command.status

    def _on_signal(self, command: Command, number: int) -> None:
        if number == signal.SIGUSR1 and self._outputs.paths and not command.handles(number):
            with self._reporting_errors():
                self._ask_agents()
                self._save()
        else:
            os.kill(command.pid, number)

    def _ask_agents(self) -> None:
        self._handover.request(asked := time.time())
        while time.time() < asked + _ANSWER_SECONDS and any(
            not each.is_final and (each.saved or 0) < asked and is_alive(each.pid)
            for each in self._handover.statuses()
        ):
            time.sleep(0.05)

    def _poll_jobs(self) -> None:
        jobs = jobs_in(self._handover)
        hang = self._keeping_first_cause(next(filter(None, map(Job.hang, jobs)), None))
        is_final = bool(jobs) and all(x.is_final for job in jobs for x in job.members)
        is_due = time.time() > self._written + (self._settings.save_every or float("inf"))
        has_changed = (hang is None) != (self._hang is None)
        if has_changed:
            tell(describe_hang(hang) if hang else "the job is making progress again")
        # After --steps the program may go on for days, and then be killed with its launcher.
        has_finished = is_final and not self._has_final and self._settings.steps
        self._hang, self._has_final = hang, is_final
        if has_changed or has_finished or is_due:
            written = self._save()
            for path in written if has_changed and hang else ():
                tell(f"wrote {path}; the job is left running")

    def _keeping_first_cause(self, hang: Hang | None) -> Hang | None:
        """Ending a hung job disturbs its ranks, but it hung for the earlier reason."""
        known = self._hang
        is_same = hang and known and hang.cause in ("died", "exited") and hang.rank == known.rank
        return known if is_same or (known and self._is_ending) else hang

    def _save(self) -> list[str]:
        self._written = time.time()
        jobs = [job for job in jobs_in(self._handover) if job.saved]
        return self._write(jobs, may_measure=False)[1] if jobs and self._outputs.paths else []

    def _deliver(self) -> None:
        jobs = jobs_in(self._handover)
        for caveat in (each for job in jobs for each in job.abrupt_end_caveats()):
            tell(caveat.text)
        if not (saved := [job for job in jobs if job.saved]):
            return tell("there is no profile" if jobs else _NO_MODEL)
        profile, written = self._write(saved, may_measure=True)
        if not self._outputs.is_quiet and saved[0].is_reported_here:
            with contextlib.suppress(OSError, ValueError):  # the reader may have closed the pipe
                show(text.render(profile, self._outputs.view))
        if len(saved) > 1:
            tell(f"the command ran {len(saved)} jobs, and the report is that of the longest")
        for path in written:
            tell(f"wrote {path}")

    def _write(self, jobs: Sequence[Job], may_measure: bool) -> tuple[Profile, list[str]]:
        """Return the first job's profile, and the paths that were written."""
        profiles: list[Profile] = []
        written: list[str] = []
        for number, job in enumerate(jobs, 1):
            paths = [files.path_of_job(each, number) for each in self._outputs.paths]
            if job.is_one_rank:
                profile = job.profile_of(job.members[0])
                profile = replace(profile, caveats=(*job.abrupt_end_caveats(), *profile.caveats))
                rank = profile.rank.number if profile.rank else 0
                paths = [files.path_of_rank(each, rank) for each in paths]
            elif job.spans_nodes:
                profile = job.profile()
                written += self._write_ranks(job, paths[:1])
                paths = []
            else:
                profile = job.profile()
                profile = replace(profile, hang=self._keeping_first_cause(profile.hang))
            profiles.append(self._with_peaks(profile, may_measure))
            written += (each for path in paths for each in self._save_as(profiles[-1], path))
        return profiles[0], written

    def _write_ranks(self, job: Job, paths: Sequence[str]) -> Iterator[str]:
        """The other nodes have the other ranks, so these files are for `flopsx merge`."""
        for path, member in ((path, member) for path in paths for member in job.saved):
            profile = self._with_peaks(job.profile_of(member), may_measure=False)
            number = member.rank.number if member.rank else 0
            yield from self._save_as(profile, files.path_of_rank(files.as_profile(path), number))

    def _with_peaks(self, profile: Profile, may_measure: bool) -> Profile:
        peaks = self._outputs.peaks
        if peaks != "measure":
            return with_peaks(profile, peaks)
        with self._reporting_errors():
            return with_peaks(profile, peaks) if may_measure else profile
        return profile

    def _save_as(self, profile: Profile, path: str) -> Iterator[str]:
        try:
            files.write(profile, path, self._outputs.view)
            yield path
        except OSError as error:
            spare = f"{self._handover.folder}-{os.path.basename(files.as_profile(path))}"
            profile.save(spare)
            tell(f"could not write {path} ({error.strerror}), so the profile is in {spare}")

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """No fault of the launcher's may cost the program its signals or its exit status."""
        try:
            yield
        except Exception as error:
            if (complaint := f"the report could not be made: {error}") not in self._complaints:
                self._complaints.add(complaint)
                with contextlib.suppress(OSError):
                    tell(complaint)


def with_peaks(profile: Profile, peaks: str | None) -> Profile:
    if peaks == "measure":
        tell("measuring this machine's peaks")
    return profile if peaks is None else profile.with_peaks(peaks)
