"""Where in the user's program to look."""

from __future__ import annotations

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo.sources import SourceLocation, source_location


def unmodelled_sources(estimate: Estimate) -> dict[str, SourceLocation | None]:
    wanted = {item.name for item in estimate.unmodelled}
    everything = estimate.module.instructions() if wanted else ()
    return {each.name: source_location(each) for each in everything if each.name in wanted}
