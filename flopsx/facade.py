"""The public `Profile` and `Diff`: the data, with its analysis, reports and files.

It is not named profile.py, since that module would take the place of `flopsx.profile()`. The
reports, the reader, merging and calibration are imported when first used. That keeps
`import flopsx` light, and lets `load()` work without torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from flopsx.analysis.prediction.modules import with_predicted_times
from flopsx.analysis.summary import Analyzed
from flopsx.combine import diff as diffing
from flopsx.hardware.cards import hardware_of, override
from flopsx.result.profile import ProfileData
from flopsx.storage.files import PathLike


class Profile(Analyzed):
    """What a profiler found. `ProfileData` describes the fields."""

    def with_peaks(self, peaks: str | Mapping[str, float]) -> "Profile":
        """Return a copy that is judged against these peaks.

        Give rates, as `{"bfloat16": 989e12, "bandwidth": 3.35e12}` or "bf16=989T,bandwidth=3.35T",
        or the name of a card, or "measure" to time this machine's device for a few seconds.
        A profile from the meta device gets predicted times.
        """
        if peaks == "measure":
            from flopsx.calibrate.calibration import measure_device

            hardware = measure_device(self)
        else:
            hardware = override(hardware_of(self), peaks, self.environment.device_type != "cpu")
        return with_predicted_times(replace(self, hardware=hardware))

    def save(self, path: PathLike, **options: Any) -> None:
        """Write the JSON that `flopsx.load()` reads, atomically.

        A path that ends in .html, .csv, .md, .tex, .txt, .speedscope.json or .trace.json gets
        that report instead, with the `options` of `report()`.
        """
        from flopsx.reports.formats import files
        from flopsx.reports.table.view import View

        files.write(self, path, View(**options))

    def report(
        self,
        *,
        by: str = "tree",
        depth: int | None = None,
        sort: str | None = None,
        name: str | None = None,
        min_share: float | None = None,
        fold: bool = True,
        phases: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        per: str = "step",
    ) -> str:
        """Return the text that `print(profile)` shows.

        `by` is "tree", or "module", "class", "op" or "shape" for a flat table. `sort` is "time",
        "flops", "macs", "bytes", "params", "calls", "memory" or "name". `name` keeps the names
        that contain it, or that match it as a glob.

        A module is hidden if it lies below `depth`, or has less than `min_share` (1% unless `name`
        is given) of the time, of the FLOPs and of the parameters. With `fold`, numbered blocks that
        are built alike share a line. `phases` chooses up to two phases for the tree's columns, or
        those that a flat table sums. `columns` chooses those beside the name, such as
        `["output_shapes", "params", "macs"]`. Tables show one step of one rank, or with
        `per="total"` the sum of all steps and ranks.
        """
        from flopsx.reports.formats import text
        from flopsx.reports.table.view import View

        return text.render(self, View(by, depth, sort, name, min_share, fold, phases, columns, per))

    def _repr_html_(self) -> str:
        from flopsx.reports.formats import html

        return html.render_frame(self)

    def __str__(self) -> str:
        return self.report()

    def __repr__(self) -> str:
        return f"<flopsx.Profile: {len(self.modules)} modules, {self.steps} steps>"


class Diff(diffing.DiffData[Profile]):
    """What `diff()` found. `DiffData` describes the fields."""

    def __str__(self) -> str:
        from flopsx.reports.diff import changes

        return changes.render(self)

    def __repr__(self) -> str:
        return f"<flopsx diff: {len(self.modules)} modules and {len(self.ops)} ops changed>"


def load(path: PathLike) -> Profile:
    """Read what `Profile.save()` wrote, or a trace of `torch.profiler`. Either may be gzipped.

    Any other file raises ValueError.
    """
    from flopsx import loading

    return public(loading.read_profile(path))


def diff(a: Profile, b: Profile, *, by: str | None = None, per: str | None = None) -> Diff:
    """Compare profile `b` with profile `a`.

    `by` is "time", "flops", "macs", "bytes", "params" or "memory". `per` is "step", "sample" or
    "token". By default it is a step, unless the two differ in the tokens or samples of one.
    """
    return Diff(**_fields_of(diffing.diff(a, b, by, per)))


def merge(profiles: Iterable[Profile | PathLike], *, partial: bool = False) -> Profile:
    """Make one profile of a distributed job from its ranks' profiles or the paths of their files.

    A file may be a trace. Counts and times are summed over the ranks, and a parameter counts once.
    `job` has the stragglers and each module's spread. Every rank must be given, unless `partial` is
    set.
    """
    from flopsx import loading
    from flopsx.combine import merge as merging

    return public(merging.merge(profiles, partial, loading.read_tables))


def public(data: ProfileData) -> Profile:
    """Give the plain data of a profile its analysis, reports and files."""
    return Profile(**_fields_of(data))


def _fields_of(data: Any) -> dict[str, Any]:
    return {each.name: getattr(data, each.name) for each in fields(data)}
