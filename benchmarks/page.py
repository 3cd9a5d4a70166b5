"""The size of each step's page, and how soon it is usable in Chromium.

    python benchmarks/page.py DATA [--only REGEX] [--runs N]

DATA holds steps/NAME/{module.hlo.xz,case.json}. A page is usable once its overview is painted.
Then each other view is opened, and the slowest is given. CPU time is that of all Chromium's processes.
Each figure is the best run's.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import hlotool
from hlotool.report.html import estimate_html

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
OFFLINE = ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def timings(browser, path):
    """Wall and CPU seconds to open the page, and then for its slowest view."""
    page = browser.new_context(offline=True).new_page()
    session = browser.new_browser_cdp_session()

    def cpu():
        return {
            each["id"]: each["cpuTime"] for each in session.send("SystemInfo.getProcessInfo")["processInfo"]
        }

    def timed(action, *arguments):
        used, start = cpu(), time.perf_counter()
        action(*arguments)
        page.evaluate(PAINTED)
        return time.perf_counter() - start, sum(now - used.get(pid, 0) for pid, now in cpu().items())

    opening = timed(page.goto, path.as_uri())
    views = [timed(page.keyboard.press, key) for key in "234567"]
    page.context.close()
    return *opening, *map(max, zip(*views, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'step':30} {'MB':>6} {'write CPU':>10} {'open':>7} {'CPU':>7} {'a view':>7} {'CPU':>7}")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for step in sorted((arguments.data / "steps").iterdir()):
            if not re.search(arguments.only, step.name):
                continue
            case = json.loads((step / "case.json").read_text())
            machine = {key: case[key] for key in ("chip", "topology", "slices")}
            estimate = hlotool.estimate(hlotool.load(step / "module.hlo.xz"), **machine)
            found, start = hlotool.findings(estimate), time.process_time()
            path = Path(folder) / "page.html"
            size = path.write_bytes(estimate_html(estimate, found).encode())
            writing = time.process_time() - start
            best = map(min, zip(*(timings(browser, path) for _ in range(arguments.runs)), strict=True))
            print(
                f"{step.name:30} {size / 1e6:6.2f} {writing:10.2f}",
                *(f"{each:7.2f}" for each in best),
                flush=True,
            )


if __name__ == "__main__":
    main()
