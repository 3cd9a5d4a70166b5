"""Says what a rewrite did."""

from __future__ import annotations

from hlotool.hlo import Instruction
from hlotool.passes.decompose.driver import Label, Rewrite
from hlotool.passes.decompose.sites import Site


def subject(label: Label) -> str:
    """Which part of the named collective is meant, if not all of it."""
    member = "" if label.member is None else f"operand {label.member}: "
    return member + ("its second half: " if label.is_second_half else "")


def describe(rewrite: Rewrite) -> str:
    plan, route, site = rewrite.choice.plan, rewrite.choice.route, rewrite.choice.plan.site
    first, last = route.rings[0], route.rings[-1]
    details = [
        f"rings of {first.size} x {last.size}" if route.is_skewed else f"a ring of {first.size}",
        "both ways" if plan.split.go_both_ways else "one way",
        "rolled" if plan.rolled else "unrolled",
    ]
    if any(ring.orders != ring.groups for ring in route.rings):
        details.append("reordered to follow the links")
    if not site.gathers:
        details.append(f"sums travel as {plan.wire_dtype}")
    if any(map(plan.kept_terms, site.dots)):
        details.append("added in one order on all devices")
    if any(collective in site.outputs for collective in site.collectives):
        details.append("assembled for its other readers")
    return f"{subject(rewrite.labels[0])}{_pattern(rewrite)}: {', '.join(details)}"


def _pattern(rewrite: Rewrite) -> str:
    site = rewrite.choice.plan.site
    dots = ", ".join(f"%{dot.name}" for dot in site.dots)
    if not site.gathers:
        return f"{dots} into {site.collectives[0].opcode}"
    partner = "".join(f" with %{label.name}" for label in rewrite.labels[1:])
    return f"all-gather{partner} on a {_kind_of_dimension(site, site.dots[0])} dimension of {dots}"


def _kind_of_dimension(site: Site, dot: Instruction) -> str:
    link = site.axis[dot]
    return "contracting" if link.result is None else "free" if None in link.operands else "batch"
