"""Fixtures that open the page in headless Chromium, or with FLOPSX_BROWSER=firefox in Firefox."""

import os
import shutil

import pytest

from flopsx.reports.formats import files
from flopsx.reports.table.view import View

IS_FIREFOX = os.environ.get("FLOPSX_BROWSER") == "firefox"
NAMES = ("firefox", "firefox-esr") if IS_FIREFOX else ("chromium", "chromium-browser")
PROGRAM = next(filter(None, map(shutil.which, NAMES)), None)
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True}
PHONE |= {} if IS_FIREFOX else {"is_mobile": True}  # Firefox has no such mode


def _is_the_page(url):
    return url.partition("#")[0].endswith("p.html")


def tap(locator):
    """Playwright cannot tap in a stock Firefox."""
    locator.click() if IS_FIREFOX else locator.tap()


# Not for the session: Playwright keeps an event loop running in this thread, and other tests fork.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if PROGRAM is None:
        pytest.skip(f"{NAMES[0]} is not on PATH")
    with playwright.sync_playwright() as driver:
        if IS_FIREFOX:
            yield driver.firefox.launch(channel="moz-firefox", executable_path=PROGRAM)
        else:
            yield driver.chromium.launch(executable_path=PROGRAM, args=["--disable-quic"])


@pytest.fixture(scope="module")
def tabs(browser):
    """One for a desk and one for a phone, and what has gone wrong in them. Each is slow to open."""
    opened, problems = {}, []

    def tab(phone):
        if phone not in opened:
            context = browser.new_context(offline=True, **PHONE if phone else {})
            page = opened[phone] = context.new_page()
            page.on("pageerror", lambda error: problems.append(error))
            page.on("dialog", lambda dialog: problems.append(dialog))
            page.on("console", lambda message: problems.append(message.text))
            page.on("request", lambda each: _is_the_page(each.url) or problems.append(each))
        return opened[phone]

    return tab, problems


@pytest.fixture
def show(tabs, tmp_path):
    """Opens a profile offline, and fails the test on an error or a request for anything else."""
    tab, problems = tabs
    problems.clear()

    def open_page(profile, in_notebook=False, phone=False, **view):
        path = tmp_path / "p.html"
        if in_notebook:
            path.write_text(profile._repr_html_().encode("ascii", "xmlcharrefreplace").decode())
        elif view:
            files.write(profile, path, View(**view))
        else:
            profile.save(path)
        page = tab(phone)
        page.bring_to_front()
        if not IS_FIREFOX:
            page.emulate_media(color_scheme="light")
        page.goto(path.as_uri())
        return page

    yield open_page
    assert problems == []
