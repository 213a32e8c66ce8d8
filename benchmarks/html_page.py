"""How long the HTML report of a 10,000-module model takes to write, to open and to use."""

import importlib.util
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flopsx
from benchmarks.scaling import model_of
from flopsx.reports.formats import files
from flopsx.reports.table.view import View


def _show(what: str, action: Callable[[], object], page: Any = None) -> None:
    """With a page, the time runs until it is painted."""
    started = time.perf_counter()
    action()
    if page:
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    print(f"| {what} | {(time.perf_counter() - started) * 1e3:,.0f} |")


def main(chromium: str, path: Path) -> None:
    from playwright.sync_api import sync_playwright

    profile = flopsx.measure(model_of(10_000), input_shape=(2, 4), backward=True)
    unfolded = path.with_name("all.html")
    print("\n| HTML report of 10,000 modules | ms |\n|---|---|")
    _show("write", lambda: profile.save(path))
    files.write(profile, unfolded, View(min_share=0, fold=False))
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        context = browser.new_context(offline=True)
        other = context.new_page()
        _show("open with --all", lambda: other.goto(unfolded.as_uri()), other)
        page = context.new_page()
        _show("open", lambda: page.goto(path.as_uri()), page)
        _show("unfold all", lambda: page.click("#unfold"), page)
        _show("pick the last row", lambda: page.press("#rows .row", "End"), page)
        _show("search", lambda: page.fill("#search", "1999"), page)


if __name__ == "__main__":
    if (found := shutil.which("chromium")) and importlib.util.find_spec("playwright"):
        with tempfile.TemporaryDirectory() as scratch:
            main(found, Path(scratch, "profile.html"))
    else:
        print("\nThe HTML report is not timed: that needs Chromium and Playwright.")
