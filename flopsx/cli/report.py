"""Show a saved profile or a trace, or several side by side, or write another format."""

import argparse
import os
from collections.abc import Sequence

from flopsx.cli.options import add_report_options, checked_view
from flopsx.facade import Profile, load
from flopsx.launch.launcher import with_peaks
from flopsx.reports.formats import files, text
from flopsx.reports.formats.console import show, tell
from flopsx.reports.table.side_by_side import compare
from flopsx.reports.table.view import View

_MOST_PROFILES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", help="a saved profile, or a trace of torch.profiler")
    parser.add_argument("others", nargs="*", type=_path, help="more of them, to show side by side")
    add_report_options(parser)


def _path(text: str) -> str:
    """Checks a profile's path. A stray word is more likely a mistaken option than a file."""
    if not os.path.exists(text) and not {".", os.sep} & set(text):
        raise argparse.ArgumentTypeError(f"unrecognized arguments: {text}, which is not a file")
    return text


def execute(options: argparse.Namespace) -> int:
    paths = [options.profile, *options.others]
    for path in paths:
        os.stat(path)
    view = checked_view(options, paths)
    if len(paths) == 1:
        deliver(load(paths[0]), options, view)
    else:
        _deliver_several(paths, options, view)
    return 0


def _deliver_several(paths: Sequence[str], options: argparse.Namespace, view: View) -> None:
    if len(paths) > _MOST_PROFILES:
        raise ValueError(
            f"a table has room for {_MOST_PROFILES} profiles, not {len(paths):,}. "
            "`flopsx merge` combines the ranks of a job"
        )
    for path in options.output:
        if not path.lower().endswith(tuple(files.SIDE_BY_SIDE)):
            endings = ", ".join(files.SIDE_BY_SIDE)
            raise ValueError(f"{path}: a table of several profiles must end in {endings}")
    loaded = (with_peaks(load(path), options.peaks) for path in paths)
    profiles = dict(zip(_labels(paths), loaded, strict=True))
    for path in options.output:
        files.write_several(profiles, path, view)
        tell(f"wrote {path}")
    if not options.output:
        show(text.render_several(compare(profiles, view)))


def _labels(paths: Sequence[str]) -> list[str]:
    """Returns distinct labels: their names, their folders, both, or numbered names."""
    stems = [os.path.basename(path).removesuffix(".gz").removesuffix(".json") for path in paths]
    folders = [os.path.basename(os.path.dirname(os.path.abspath(path))) for path in paths]
    for labels in (stems, folders, list(map("/".join, zip(folders, stems, strict=True)))):
        if len(set(labels)) == len(paths) and all(labels):
            return labels
    return [f"{stem}#{number}" for number, stem in enumerate(stems, 1)]


def deliver(
    profile: Profile, options: argparse.Namespace, view: View, always_show: bool = False
) -> None:
    profile = with_peaks(profile, options.peaks)
    for path in options.output:
        files.write(profile, path, view)
        tell(f"wrote {path}")
    if always_show or not options.output:
        show(text.render(profile, view))
