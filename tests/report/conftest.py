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
def tab():
    """One tab of the system's own Chromium, driven over a pipe: Playwright downloads nothing."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        _unavailable("there is no chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        _unavailable("playwright is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        context = browser.new_context(offline=True)
        context.set_default_timeout(60_000)
        yield context.new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a page from a file. The test fails if it logs an error or asks for anything else."""
    path = tmp_path / "report.html"
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda request: (
            request.url.split("#")[0] != path.as_uri() and problems.append(request.url)
        ),
    }

    def open_page(text, address="", width=1360):
        path.write_text(text, encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(f"{path.as_uri()}#{address}")
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []
