"""Shows the progress of long work on stderr: as bars in a terminal, and as a few lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from flopsx import units
from flopsx.reports.formats.console import tell

_SECONDS_BEFORE_BAR, _SECONDS_A_LINE = 0.2, 10.0

_shown: list[Any] = []  # the display, while any bar is drawn: a terminal has room for only one


@contextlib.contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share of the work that is done. Short work shows nothing."""
    in_terminal = bool(sys.stderr and sys.stderr.isatty())
    due = time.monotonic() + (_SECONDS_BEFORE_BAR if in_terminal else _SECONDS_A_LINE)
    draw: Callable[[float], None] | None = None

    def advance(share: float) -> None:
        nonlocal due, draw
        if time.monotonic() < due:
            return
        if in_terminal:
            draw = draw or stack.enter_context(bar(description))
            draw(share)
        elif sys.stderr:
            due = time.monotonic() + _SECONDS_A_LINE
            tell(f"{description}: {share:.0%}")

    with contextlib.ExitStack() as stack:
        yield advance


@contextlib.contextmanager
def bar(description: str, total: int = 100) -> Iterator[Callable[[float], None]]:
    """Draws a bar at once. Yields a function that takes the share of the work that is done."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    with contextlib.ExitStack() as stack:
        if not _shown:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            console = Console(stderr=True)
            display = Progress(*columns, console=console, transient=True, redirect_stdout=False)
            _shown.append(stack.enter_context(display))
            stack.callback(_shown.clear)
        display = _shown[0]
        task = display.add_task(escape(units.printable(description)), total=total)
        stack.callback(display.remove_task, task)
        stack.callback(display.refresh)
        yield lambda share: display.update(task, completed=round(share * total))
