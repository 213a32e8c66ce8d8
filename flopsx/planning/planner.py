"""Plans a job: runs it on the meta device, judges it against a card, and finds what fits."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from flopsx.analysis.prediction.capacity import capacity_of
from flopsx.calibrate.calibration import default_device
from flopsx.facade import Profile
from flopsx.planning import configs
from flopsx.planning.request import Request
from flopsx.planning.runner import Runner, as_user_error
from flopsx.planning.sizing import Sizer


def runner_for(request: Request, show_progress: configs.ShowProgress) -> Runner:
    @contextlib.contextmanager
    def reporting(doing: str) -> Iterator[None]:
        with show_progress(doing), as_user_error(doing):
            yield

    return Runner(configs.source_of(request, reporting))


def plan(request: Request, peaks: str | None, show_progress: configs.ShowProgress) -> Profile:
    """Plans a job. `show_progress` is entered around each slow part. Failures raise ValueError."""
    if peaks == "measure":
        request = request._replace(on_cpu=default_device().type == "cpu")
    runner = runner_for(request, show_progress)
    with show_progress(doing := "counting on the meta device"), as_user_error(doing):
        profile = runner.run(request)
    if peaks is None:
        return profile
    with (
        show_progress("measuring this machine") if peaks == "measure" else contextlib.nullcontext()
    ):
        profile = with_predictions(profile, peaks)
    capacity, planned = capacity_of(profile), profile.plan
    if capacity is None or planned is None:
        return profile

    def run(changed: Request) -> Profile:
        with as_user_error(f"trying a batch of {changed.batch:,}"):
            return profile if changed == request else runner.run(changed, with_counts=False)

    with show_progress("searching for what fits"):
        sizing = Sizer(run, capacity).size(
            request, planned.tokens and planned.tokens // planned.batch
        )
    return replace(profile, plan=replace(planned, sizing=sizing))


def with_predictions(profile: Profile, peaks: str) -> Profile:
    profile = profile.with_peaks(peaks)
    if not profile.analysis.prediction:
        return profile
    # The report explains the times itself.
    return replace(profile, caveats=tuple(n for n in profile.caveats if n.kind != "meta device"))
