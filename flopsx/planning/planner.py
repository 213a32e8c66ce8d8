"""Plans a job: runs it on the meta device, judges it against a card, and finds what fits."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from flopsx.analysis.prediction.capacity import capacity_of
from flopsx.calibrate.calibration import default_device
from flopsx.facade import Profile
from flopsx.planning import configs
from flopsx.planning.request import Request
from flopsx.planning.runner import Runner, explained
from flopsx.planning.sizing import Sizer


def runner_for(request: Request, stage: configs.Stage) -> Runner:
    @contextlib.contextmanager
    def explained_stage(doing: str) -> Iterator[None]:
        with stage(doing), explained(doing):
            yield

    return Runner(configs.source_of(request, explained_stage))


def plan(request: Request, peaks: str | None, stage: configs.Stage) -> Profile:
    """Plans a job. `stage` is entered around each slow part, and failures raise ValueError."""
    if peaks == "measure":
        request = request._replace(on_cpu=default_device().type == "cpu")
    runner = runner_for(request, stage)
    with stage(doing := "counting on the meta device"), explained(doing):
        profile = runner.run(request)
    if peaks is None:
        return profile
    with stage("measuring this machine") if peaks == "measure" else contextlib.nullcontext():
        profile = judged(profile, peaks)
    capacity, job = capacity_of(profile), profile.plan
    if capacity is None or job is None:
        return profile

    def run(changed: Request) -> Profile:
        with explained(f"trying a batch of {changed.batch:,}"):
            return profile if changed == request else runner.run(changed, counted=False)

    with stage("searching for what fits"):
        sizing = Sizer(run, capacity).size(request, job.tokens and job.tokens // job.batch)
    return replace(profile, plan=replace(job, sizing=sizing))


def judged(profile: Profile, peaks: str) -> Profile:
    profile = profile.with_peaks(peaks)
    if not profile.analysis.prediction:
        return profile
    # The report explains the times itself.
    return replace(profile, caveats=tuple(n for n in profile.caveats if n.kind != "meta device"))
