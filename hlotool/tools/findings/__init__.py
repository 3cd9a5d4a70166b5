"""`hlotool.findings`: what to change in a step, most valuable first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo.gc_pause import gc_paused
from hlotool.tools.findings import (
    attention,
    balance,
    blocks,
    collective_matmul,
    copies,
    donation,
    exposed,
    looped_sums,
    memory,
    padding,
    precision,
    ragged,
    recomputation,
    resharding,
    routines,
    scanned_cache,
    unexplained,
)
from hlotool.tools.findings.finding import Finding
from hlotool.tools.findings.step import Flaw, Step
from hlotool.tools.findings.trials import Trial, Trials

__all__ = ["Finding", "findings"]

# Where two rules could gain the same time, the earlier has it: a cause stands before its symptom.
_RULES = (
    memory.out_of_hbm,
    memory.out_of_vmem,
    donation.undonated,
    scanned_cache.copied_caches,
    resharding.needless_collectives,
    looped_sums.sums_in_loops,
    collective_matmul.loops_of_permutes,
    attention.plain_attention,
    balance.unbalanced_kernels,
    recomputation.checkpointed,
    recomputation.by_the_compiler,
    exposed.collectives,
    exposed.host_transfers,
    ragged.dense_ragged_dots,
    routines.slow_routines,
    precision.wide_matmuls,
    blocks.small_blocks,
    padding.in_memory,
    padding.in_matmuls,
    padding.in_kernels,
    copies.costly_copies,
    memory.short_of_vmem,
)
_FATAL = ("out-of-hbm", "out-of-vmem")
_WORTH_OF_A_BOUND = 1 / 3  # beside a gain that was timed


def findings(estimate: Estimate) -> list[Finding]:
    """What would stop the step from compiling, then the rest by the share of time or HBM to gain."""
    if not isinstance(estimate, Estimate):
        raise TypeError(f"expected the result of hlotool.estimate, not {type(estimate).__name__}")
    with gc_paused():
        step = Step(estimate)
        trials = Trials(step)
        tried = [*trials.run([*_changes((flaw for rule in _RULES for flaw in rule(step)), step, trials)])]
        tried += trials.run([*_changes(unexplained.slow_ops(step, trials.changed), step, trials)])
        found = [_finding(trial, step, trials) for trial in tried]

    def rank(finding: Finding) -> tuple[bool, float]:
        of_step = step.share(finding.gain_seconds) * (_WORTH_OF_A_BOUND if finding.gain_is_bound else 1)
        return finding.kind not in _FATAL, -max(of_step, finding.gain_bytes / estimate.machine.hbm_bytes)

    found.sort(key=rank)
    return [_with_cure(each, found) if each.kind == "out-of-hbm" else each for each in found]


def _with_cure(too_large: Finding, found: list[Finding]) -> Finding:
    """Another finding's remedy may free enough."""
    cures = (each for each in found if each.kind not in _FATAL and each.gain_bytes >= too_large.gain_bytes)
    cure = next(cures, too_large)
    return replace(too_large, remedy=cure.remedy, command=cure.command)


def _changes(flaws: Iterable[Flaw], step: Step, trials: Trials) -> Iterator[Trial]:
    """Flaws with one remedy, by source line. Lines that don't matter alone may still matter together."""
    alike: dict[tuple[str, str], list[Flaw]] = {}
    for flaw in flaws:
        alike.setdefault((flaw.kind, flaw.remedy), []).append(flaw)
    for group in alike.values():
        if not trials.matters(trials.hoped(group)):
            continue
        by_line: dict[object, list[Flaw]] = {}
        for flaw in group:
            line = None if flaw.everywhere else step.scopes.origins.source(flaw.instruction)
            by_line.setdefault(line, []).append(flaw)
        hopes = list(map(trials.hoped, by_line.values()))
        rest = trials.hoped([flaw for hope in hopes if not trials.matters(hope) for flaw in hope.flaws])
        yield from filter(trials.matters, [*hopes, rest])


def _finding(trial: Trial, step: Step, trials: Trials) -> Finding:
    source_of = step.scopes.origins.source
    flaws = sorted(trial.flaws, key=lambda flaw: (-trials.most_seconds(flaw.costs), -flaw.size))
    first = flaws[0]
    names = dict.fromkeys(each.name for flaw in flaws for each in (flaw.instruction, *flaw.others))
    source = source_of(first.instruction)
    elsewhere = ", on several lines" if any(source_of(flaw.instruction) != source for flaw in flaws) else ""
    return Finding(
        kind=first.kind,
        title=first.title + (f" (and {len(flaws) - 1} more like it{elsewhere})" if len(flaws) > 1 else ""),
        remedy=first.remedy,
        instruction_names=tuple(names),
        source=source,
        scope=step.scopes.of(first.instruction).brief,
        gain_seconds=trial.seconds,
        gain_bytes=trial.size,
        gain_is_bound=trial.is_bound,
        command=_command(first, step),
    )


def _command(flaw: Flaw, step: Step) -> str:
    """A change to the source shows only in a new dump."""
    if not step.request:
        return ""
    if flaw.rebuild and flaw.rebuild.passes:
        return step.request.command("opt", "--passes", flaw.rebuild.passes, "-o", "changed.hlo")
    if flaw.rebuild and flaw.rebuild.options:
        return step.request.changed(flaw.rebuild.options).command("analyze")
    # A script is edited where it stands, which leaves nothing to compare it with.
    again = ("analyze",) if step.request.is_of_script else ("diff", "changed.hlo")
    return step.request.command(*flaw.command or again)
