"""`hlotool.findings`: what to change in a step, most valuable first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo.gc_pause import gc_paused
from hlotool.tools.findings import (
    blocks,
    copies,
    exposed,
    memory,
    padding,
    precision,
    ragged,
    recomputation,
    resharding,
)
from hlotool.tools.findings.finding import Finding
from hlotool.tools.findings.step import Flaw, Step

__all__ = ["Finding", "findings"]

# Where two rules could gain the same time, the earlier has it: a cause stands before its symptom.
_RULES = (
    memory.out_of_hbm,
    memory.out_of_vmem,
    resharding.needless_collectives,
    recomputation.checkpointed,
    recomputation.by_the_compiler,
    exposed.collectives,
    exposed.host_transfers,
    ragged.dense_ragged_dots,
    precision.wide_matmuls,
    blocks.small_blocks,
    padding.in_memory,
    padding.in_matmuls,
    padding.in_kernels,
    copies.costly_copies,
    memory.short_of_vmem,
)
_FATAL = ("out-of-hbm", "out-of-vmem")
_ONE_FLAG_FOR_ALL = ("short-of-vmem",)

_LEAST_SHARE_OF_STEP = 0.01
_LEAST_SECONDS = 1e-6  # about what it takes to start an op
_LEAST_SHARE_OF_HBM = 0.01
_LEAST_SHARE_OF_PEAK = 0.1
_LEAST_BYTES = 1 << 20


def findings(estimate: Estimate) -> list[Finding]:
    """What would stop the step from compiling, then the rest by the share of time or HBM to gain."""
    if not isinstance(estimate, Estimate):
        raise TypeError(f"expected the result of hlotool.estimate, not {type(estimate).__name__}")
    with gc_paused():
        step = Step(estimate)
        alike: dict[tuple[str, str], list[Flaw]] = {}
        for rule in _RULES:
            for flaw in rule(step):
                alike.setdefault((flaw.kind, flaw.remedy), []).append(flaw)
        found = [_merged(group, step) for flaws in alike.values() for group in _reported(flaws, step)]

    def rank(finding: Finding) -> tuple[bool, float]:
        of_hbm = finding.gain_bytes / estimate.machine.hbm_bytes
        return finding.kind not in _FATAL, -max(step.share(finding.gain_seconds), of_hbm)

    return sorted(found, key=rank)


def _reported(flaws: list[Flaw], step: Step) -> Iterator[list[Flaw]]:
    """Flaws with one remedy, by source line. Lines that don't matter alone may still matter together."""
    estimate, source_of = step.estimate, step.scopes.origins.source
    if not _matters(flaws, estimate):
        return
    by_line: dict[object, list[Flaw]] = {}
    for flaw in flaws:
        line = None if flaw.kind in _ONE_FLAG_FOR_ALL else source_of(flaw.instruction)
        by_line.setdefault(line, []).append(flaw)
    rest: list[Flaw] = []
    for group in by_line.values():
        if _matters(group, estimate):
            yield group
        else:
            rest += group
    if _matters(rest, estimate):
        yield rest


def _matters(flaws: list[Flaw], estimate: Estimate) -> bool:
    seconds, size = sum(flaw.seconds for flaw in flaws), sum(flaw.size for flaw in flaws)
    return (
        any(flaw.always for flaw in flaws)
        or seconds >= max(_LEAST_SHARE_OF_STEP * estimate.step_seconds, _LEAST_SECONDS)
        or size >= max(_LEAST_SHARE_OF_PEAK * estimate.peak_hbm_bytes, _LEAST_BYTES)
        or size >= _LEAST_SHARE_OF_HBM * estimate.machine.hbm_bytes
    )


def _merged(group: Iterable[Flaw], step: Step) -> Finding:
    source_of = step.scopes.origins.source
    flaws = sorted(group, key=lambda flaw: (-flaw.seconds, -flaw.size))
    first = flaws[0]
    names = dict.fromkeys(each.name for flaw in flaws for each in (flaw.instruction, *flaw.others))
    sizes = [flaw.size for flaw in flaws]
    source = source_of(first.instruction)
    elsewhere = ", on several lines" if any(source_of(flaw.instruction) != source for flaw in flaws) else ""
    return Finding(
        kind=first.kind,
        title=first.title + (f" (and {len(flaws) - 1} more like it{elsewhere})" if len(flaws) > 1 else ""),
        remedy=first.remedy,
        instruction_names=tuple(names),
        source=source,
        scope=step.scopes.of(first.instruction).brief,
        gain_seconds=sum(flaw.seconds for flaw in flaws),
        # Ops take turns in scoped VMEM, whereas buffers at the peak are all there at once.
        gain_bytes=max(sizes) if first.kind == "out-of-vmem" else sum(sizes),
    )
