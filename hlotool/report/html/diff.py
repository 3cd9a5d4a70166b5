"""The difference between two dumps as a page."""

from __future__ import annotations

from hlotool.costmodel.estimate import Estimate
from hlotool.report.html.data import summary
from hlotool.report.html.document import document
from hlotool.report.text import PHASE_TITLES, RESOURCE_TITLES
from hlotool.tools.analyze.breakdowns.model_parts import by_part
from hlotool.tools.analyze.breakdowns.totals import by_phase, placed_ops
from hlotool.tools.diff import Diff


def diff_html(diff: Diff) -> str:
    sides = {"before": _side(diff.before), "after": _side(diff.after)}
    data = diff.to_dict() | sides | {"places": RESOURCE_TITLES, "phaseTitles": PHASE_TITLES}
    title = f"{diff.before.module.name[:40]} against {diff.after.module.name[:40]}"
    return document(title, data, ("diff/overview", "diff/changes"))


def _side(estimate: Estimate) -> dict[str, object]:
    scopes = estimate.scopes
    ops = placed_ops(estimate)
    return summary(estimate) | {
        "phases": {PHASE_TITLES[total.label]: total.seconds for total in by_phase(ops)},
        "parts": {total.label: total.seconds for total in by_part(ops, scopes.origins)},
    }
