"""Lays out plain text for a terminal or a log.

This runs in the user's program, so it does without rich, whose import draws from `random`.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from flopsx import units

WIDTH = 80
LEAST_NAME_WIDTH = 24

_GUIDES = re.compile(r"(?:\+\d+ )?[│ ]*[├└] ")
_CONTINUED = str.maketrans("├└+0123456789", "│" + " " * 12)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lays out a column of names and columns of numbers, two spaces apart if there is room."""
    names, *widths = (widest(column) for column in zip(*rows, strict=True))
    gap = 2 if names + sum(widths) + 2 * len(widths) <= WIDTH else 1
    widths = [gap + width for width in widths]
    widths.insert(0, min(names, max(1, WIDTH - sum(widths))))
    return [line.rstrip() for row in rows for line in row_lines(row, widths)]


def row_lines(row: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    """Yields the lines of one row. A long name gets a line of its own."""
    name, *cells = map(units.printable, row)
    pairs = zip(cells, widths[1:], strict=True)
    figures = "".join(" " * max(1, width - width_of(cell)) + cell for cell, width in pairs)
    start = widths[0] + len(figures) - len(figures.lstrip())
    guides = found[0] if (found := _GUIDES.match(name)) else ""
    *above, name = _name_lines(guides, name[len(guides) :])
    yield from above
    if figures.strip() and width_of(name) >= start:
        yield name
        name = guides.translate(_CONTINUED)[: start - 1]
    line = name + " " * (start - width_of(name)) + figures.strip()
    yield from [line] if width_of(line.rstrip()) <= WIDTH else wrapped(line, WIDTH)


def _name_lines(guides: str, name: str) -> list[str]:
    if len(guides) + width_of(name) <= WIDTH:
        return [guides + name]
    if guides and width_of(name) <= WIDTH:
        return [guides, " " * (WIDTH - width_of(name)) + name]
    first, *more = wrapped(name, WIDTH - len(guides))
    return [guides + first, *(guides.translate(_CONTINUED) + line for line in more)]


def widest(texts: Iterable[str]) -> int:
    return max((width_of(units.printable(text)) for text in texts), default=0)


def numbered(items: Iterable[str]) -> Iterator[str]:
    for number, item in enumerate(items, 1):
        first, *more = wrapped(f"{number}. {units.printable(item)}", WIDTH, indent=3)
        yield first
        yield from (" " * min(3, WIDTH - width_of(line)) + line for line in more)


def prose(paragraphs: Iterable[str]) -> list[str]:
    return [line for each in paragraphs for line in wrapped(units.printable(each), WIDTH)]


def width_of(text: str) -> int:
    """Returns the text's width in cells: a Chinese character takes two, and an accent none."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me")
    )


def wrapped(text: str, width: int, indent: int = 0) -> list[str]:
    """Breaks text into lines at spaces. A word longer than a line breaks after a dot.

    Lines after the first leave room for an `indent`, unless a word needs that room.
    """
    lines = [""]
    for word in re.findall(r" *[^ ]+ *", text):
        if lines[-1] and width_of(lines[-1] + word.rstrip()) > width - indent * (len(lines) > 1):
            lines.append("")
        while (start := _start(word, width)) != word and word[len(start) :].strip():
            start = start[: start.rfind(".") + 1] or start
            lines[-1:] = [start, ""]
            word = word[len(start) :]
        lines[-1] += word
    return [line.rstrip() for line in lines]


def _start(text: str, width: int) -> str:
    text = text[:width]
    while width_of(text) > width:
        text = text[:-1]
    return text
