"""The table of source lines."""

from collections.abc import Iterator

from flopsx.result.parts.lines import Line, describe_line
from flopsx.result.profile import ProfileData


def name_of(line: Line) -> str:
    return describe_line(line).removeprefix(" at ")


def line_remarks(profile: ProfileData) -> Iterator[str]:
    if profile.lines is None:
        how = "with_stack=True" if profile.trace else 'lines=True, and detail="op"'
        yield f"This profile has no source lines: they need {how}."
    else:
        yield (
            "A line has the time that it spent outside ops"
            + (", and stands for its whole function." if profile.trace else ", from samples.")
            + " Syncs are its reads of a tensor's value, each of which stalls a GPU."
        )
