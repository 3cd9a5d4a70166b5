"""`hlotool.findings`: what to change in a step, most valuable first."""

from __future__ import annotations

from hlotool.advice.findings.finding import Finding
from hlotool.costmodel.estimate import Estimate

__all__ = ["Finding", "findings"]


def findings(estimate: Estimate) -> list[Finding]:
    return [
        Finding(
            kind="exposed-collective",
            title=f"Compute waits for {op.name}",
            remedy="Try hlotool opt.",
            instruction_names=(op.name,),
            source=op.source,
            gain_seconds=op.exposed_seconds,
        )
        for op in sorted(estimate.ops, key=lambda op: -op.exposed_seconds)
        if op.cost.transfer and op.cost.transfer.is_network and op.exposed_seconds > estimate.step_seconds / 100
    ]
