"""Pages: an estimate's here, and those of `diff` and `plan` in their own modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from hlotool.costmodel.estimate import Estimate
from hlotool.report.html.data import page_data
from hlotool.report.html.document import document
from hlotool.tools.findings import Finding

_PARTS = ("data", "links", "runs", "timeview", "picture", "hbm", "totals", "findings", "graph", "details")
_VIEWS = ("overview", "timeline", "breakdowns", "ops", "source", "roofline", "memory")


def estimate_html(
    estimate: Estimate,
    findings: Sequence[Finding],
    *,
    source_folders: Sequence[Path] = (),
    log: Callable[[str], None] = lambda _: None,
) -> str:
    """It holds the program's files only from `source_folders`, and tells `log` which."""
    data = page_data(estimate, findings, source_folders)
    if source_folders:
        held = (
            ", ".join(data["files"]) or "no source: no file there is one that the dump names, as it was then"
        )
        log(f"The page holds {held}.")
    scripts = [f"step/{name}" for name in (*_PARTS, *_VIEWS)]
    return document(f"{estimate.module.name[:80]} on {estimate.machine}", data, scripts, ("d3", "dagre"))
