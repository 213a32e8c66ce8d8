"""Chooses a file's format by its name."""

import os
from collections.abc import Callable, Mapping

from flopsx.analysis.summary import Analyzed
from flopsx.reports.formats import csv, html, latex, markdown, speedscope, text, trace
from flopsx.reports.table.side_by_side import Comparison, compare
from flopsx.reports.table.view import View
from flopsx.storage.document import dumps
from flopsx.storage.files import PathLike, write_atomically

Renderer = Callable[[Analyzed, View], str]

REPORTS: dict[str, Renderer] = {
    ".html": html.render,
    ".csv": csv.render,
    ".md": markdown.render,
    ".tex": latex.render,
    ".txt": lambda profile, view: text.render(profile, view) + "\n",
    ".speedscope.json": speedscope.render,
    ".trace.json": trace.render,
}
SIDE_BY_SIDE: dict[str, Callable[[Comparison], str]] = {
    ".csv": csv.render_several,
    ".md": markdown.render_several,
    ".tex": latex.render_several,
    ".txt": lambda comparison: text.render_several(comparison) + "\n",
}


def _suffix_of(path: PathLike) -> str:
    name = "." + os.path.basename(path).lower()
    return next((suffix for suffix in REPORTS if name.endswith(suffix)), ".json")


def renderer_for(path: PathLike) -> Renderer | None:
    """Returns the renderer for a report's file name, or None for a saved profile's."""
    return REPORTS.get(_suffix_of(path))


def is_timeline_path(path: PathLike) -> bool:
    return renderer_for(path) is trace.render


def path_of_rank(path: str, rank: int) -> str:
    """Inserts the rank before a file's suffix: p.trace.json becomes p.rank3.trace.json."""
    return _with_label(path, f"rank{rank}")


def path_of_job(path: str, number: int) -> str:
    """The first job of a command has the path itself, and the second one p.job2.json."""
    return path if number == 1 else _with_label(path, f"job{number}")


def as_profile(path: str) -> str:
    """Gives a report's path the ending of a saved profile."""
    return path[: len(path) + 1 - len(_suffix_of(path))] + "json"


def _with_label(path: str, label: str) -> str:
    folder, name = os.path.split(path)
    cut = len(name) + 1 - len(_suffix_of(name))  # just after the dot
    return os.path.join(folder, f"{name[:cut]}{label}.{name[cut:]}")


def write(profile: Analyzed, path: PathLike, view: View) -> None:
    render = renderer_for(path)
    write_atomically(path, render(profile, view) if render else dumps(profile))


def write_several(profiles: Mapping[str, Analyzed], path: str, view: View) -> None:
    suffix = _suffix_of(path)
    write_atomically(path, SIDE_BY_SIDE[suffix](compare(profiles, view, whole=suffix == ".csv")))
