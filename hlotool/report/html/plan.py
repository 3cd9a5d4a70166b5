"""A plan as a page."""

from __future__ import annotations

from hlotool.report.html.document import document
from hlotool.report.plan import DROPPED_TITLES, entry_name, verdict
from hlotool.report.text import RESOURCE_TITLES
from hlotool.tools.plan.results import Entry, Plan, Ranking


def plan_html(plan: Plan) -> str:
    data = {
        "machines": [str(machine) for machine in plan.machines or [plan.machine]],
        "fixed": [f"{name}={label}" for name, label in plan.fixed_choices.items()],
        "rankBy": plan.rank_by,
        "hasTokens": plan.has_tokens,
        "rankings": [_ranking(ranking, plan) for ranking in plan.rankings],
        "dropped": [_entry(entry, plan) for entry in plan.dropped],
        "droppedTitles": DROPPED_TITLES,
        "places": RESOURCE_TITLES,
        "notes": plan.notes,
    }
    return document(
        f"A plan for {plan.machine}",
        data,
        ("plan/candidate", "plan/frontier", "plan/ranking", "plan/dropped"),
    )


def _ranking(ranking: Ranking, plan: Plan) -> dict[str, object]:
    return {
        "group": ranking.group,
        "maxLatency": ranking.max_latency,
        "isPriced": ranking.is_priced,
        "verdict": [(label, text) for label, text in verdict(ranking, plan).items() if label],
        "entries": [_entry(entry, plan) | {"point": ranking.point(entry)} for entry in ranking.fitting],
    }


def _entry(entry: Entry, plan: Plan) -> dict[str, object]:
    return entry.to_dict() | {"label": entry_name(entry, plan), "capacity": entry.machine.usable_hbm_bytes}
