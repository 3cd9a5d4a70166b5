import os
import shutil

import pytest

# Chromium must make no request of its own, and can resolve no name if it tries.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def _unavailable(reason):
    if os.environ.get("HLOTOOL_REQUIRE_BROWSER_TESTS"):
        pytest.fail(f"{reason}, and this run must not skip the browser tests")
    pytest.skip(reason)


@pytest.fixture(scope="module")
def browser():
    """The system's own Chromium, driven over a pipe: Playwright downloads nothing."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        _unavailable("there is no chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        _unavailable("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. The test fails if it logs an error or asks for anything else."""
    context = browser.new_context(viewport={"width": 1360, "height": 900}, offline=True)
    context.set_default_timeout(90_000)
    path = tmp_path / "report.html"
    problems = []

    def open_page(text):
        path.write_text(text, encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []
