"""Fixtures that open the page in headless Chromium."""

import shutil

import pytest

from flopsx.reports.formats import files
from flopsx.reports.table.view import View

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


# Not for the session: Playwright keeps an event loop running in this thread, and other tests fork.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture(scope="module")
def tabs(browser):
    """One for a desk and one for a phone, and what has gone wrong in them. Each is slow to open."""
    opened, problems = {}, []

    def tab(phone):
        if phone not in opened:
            context = browser.new_context(offline=True, **PHONE if phone else {})
            page = opened[phone] = context.new_page()
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on("console", lambda message: problems.append(message.text))
            page.on("request", lambda each: each.url.endswith("p.html") or problems.append(each))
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
        page.emulate_media(color_scheme="light")
        page.goto(path.as_uri())
        return page

    yield open_page
    assert problems == []
