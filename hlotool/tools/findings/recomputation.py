"""Work that is done twice, to save memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.layouts import stored_bytes
from hlotool.tools.analyze.breakdowns.scopes import COMPILER_CLONE
from hlotool.tools.findings.step import Flaw, Step
from hlotool.units import brief_bytes

_USABLE_HBM = 0.95  # the rest is for the runtime and for fragmentation
_WORTH_KNOWING = 0.1
_LEAST_SHARE = 0.01
_SCOPES_NAMED = 3


def checkpointed(step: Step) -> Iterator[Flaw]:
    """The gain is that of keeping only the results that fit, the dearest for their size first."""
    phase = [op for op in step.estimate.ops if step.scopes.is_recomputed(op.instruction)]
    total = step.share(sum(op.step_seconds for op in phase))
    repeated = {op for op in phase if not COMPILER_CLONE.search(op.name)}
    again = [op for op in step.ops if op.cost.core_seconds and op in repeated]
    if step.share(sum(op.step_seconds for op in again)) < _LEAST_SHARE:
        return
    spare = 0 if _clones(step) else step.machine.hbm_bytes * _USABLE_HBM - step.estimate.peak_hbm_bytes
    kept, used = [], 0
    worth_keeping = (op for op in again if op.cost.matmul_flops)
    for op in sorted(worth_keeping, key=lambda op: _kept_bytes(op) / (op.runs * op.seconds)):
        if used + _kept_bytes(op) <= spare:
            kept.append(op)
            used += _kept_bytes(op)
    whose = "jax.checkpoint's" if len(repeated) == len(phase) else "jax.checkpoint's and the compiler's"
    title = f"{whose} recomputation takes {total:.1%} of the step"
    if step.share(sum(op.runs * op.seconds for op in kept)) >= _LEAST_SHARE:
        kept.sort(key=lambda op: -op.step_seconds)
        places = dict.fromkeys(
            step.scopes.of(op.instruction).brief or str(op.source or op.name) for op in kept
        )
        yield Flaw(
            "recomputation",
            kept[0].instruction,
            f"{title}, and HBM has room to keep {brief_bytes(used)} of its results",
            f"Keep the results of {', '.join(list(places)[:_SCOPES_NAMED])}: mark them with checkpoint_name, "
            "and list them in the policy save_only_these_names.",
            sum(step.claim_each_run(op, op.seconds) for op in kept),
            others=tuple(op.instruction for op in kept[1:]),
        )
    elif total >= _WORTH_KNOWING and step.estimate.fits_hbm:
        yield Flaw(
            "recomputation",
            again[0].instruction,
            f"{title}, and HBM has no room for the results that would save most",
            "Only if memory can be found: offload them (the policy save_and_offload_only_these_names), shard "
            "over more devices, or use a smaller batch.",
            others=tuple(op.instruction for op in again[1:]),
            always=True,
        )


def _kept_bytes(op: OpEstimate) -> int:
    """Each run's result must last from the forward pass to the backward one."""
    return op.runs * _result_bytes(op)


def _result_bytes(op: OpEstimate) -> int:
    shape = op.instruction.shape
    if op.cost.phase == "step" and shape.elements:
        shape = shape.elements[0]  # the others are the buffers of the collective that it drives
    return stored_bytes(shape)


def by_the_compiler(step: Step) -> Iterator[Flaw]:
    if clones := _clones(step):
        yield Flaw(
            "recomputation",
            clones[0].instruction,
            f"The compiler ran short of HBM, so it repeats {clones[0].name}"
            + (f" and {len(clones) - 1} other ops" if len(clones) > 1 else ""),
            "Free some HBM, with a smaller batch, more sharding or offloading, and it will stop.",
            sum(map(step.claim, clones)),
            others=tuple(op.instruction for op in clones[1:]),
        )


def _clones(step: Step) -> list[OpEstimate]:
    """XLA clones an op when the program wouldn't fit otherwise. A clone that stands alone has only moved."""
    named = [op for op in step.ops if COMPILER_CLONE.search(op.name)]
    if not named:
        return []
    copies = Counter(COMPILER_CLONE.split(op.name)[0] for op in step.estimate.ops)
    clones = []
    for op in named:
        original = COMPILER_CLONE.split(op.name)[0]
        if copies[original] > 1:
            copies[original] -= 1
            clones.append(op)
    return clones
