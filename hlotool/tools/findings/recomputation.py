"""Work that is done twice, to save memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from hlotool.analysis.scopes import COMPILER_CLONE, repeats_among
from hlotool.analysis.values import Value
from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import OpEstimate
from hlotool.costmodel.layouts import stored_bytes
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.sources import source_location
from hlotool.tools.findings.step import LEAST_SHARE, Flaw, Step, lasting, scaled
from hlotool.units import brief_bytes

_USABLE_HBM = 0.95  # the rest is for the runtime and for fragmentation
_WORTH_KNOWING = 0.1
_MOST_NAMED = 5
_NUMBER = re.compile(r"\d+(?='?\]\[|'?\]\.)")  # of a layer, among others


def checkpointed(step: Step) -> Iterator[Flaw]:
    """The gain is that of keeping only the results that fit, the dearest for their size first."""
    phase = [op for op in step.estimate.ops if step.scopes.is_recomputed(op.instruction)]
    total = step.share(sum(op.step_seconds for op in phase))
    repeated = {op for op in phase if not COMPILER_CLONE.search(op.name)}
    again = [op for op in step.ops if op.cost.core_seconds and op in repeated]
    if step.share_of(again) < LEAST_SHARE:
        return
    kept = _worth_keeping(step, again)
    ops = sorted((op for group in kept.values() for op in group), key=lambda op: -op.step_seconds)
    whose = "jax.checkpoint's" if len(repeated) == len(phase) else "jax.checkpoint's and the compiler's"
    title = f"{whose} recomputation takes {total:.1%} of the step"
    if step.share(sum(_saved(step, op) for op in ops)) >= LEAST_SHARE:
        costs: dict[Instruction, OpCost] = {}
        for op in ops:
            costs |= lasting(op, _keeping_seconds(step, op))
        yield Flaw(
            "recomputation",
            ops[0].instruction,
            f"{title}, and HBM has room to keep {brief_bytes(_kept_bytes(step, ops))} of its results",
            f"Keep the results of {'; '.join(kept)}. Mark each, in every layer, with "
            f"checkpoint_name(x, 'kept'), and give "
            "jax.checkpoint policy=jax.checkpoint_policies.save_only_these_names('kept').",
            costs,
            others=tuple(op.instruction for op in ops[1:]),
            always=total >= _WORTH_KNOWING,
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


def _worth_keeping(step: Step, again: list[OpEstimate]) -> dict[str, list[OpEstimate]]:
    """By what the user would call them. One name marks a matmul in every layer, so it is all or none."""
    spare = 0 if _clones(step) else step.machine.hbm_bytes * _USABLE_HBM - step.estimate.peak_hbm_bytes
    alike: dict[str, list[OpEstimate]] = {}
    first: dict[str, str] = {}
    for op in again if spare > 0 else ():
        if op.cost.matmul_flops and _saved(step, op) > 0:
            label = _label(step, op)
            alike.setdefault(first.setdefault(_NUMBER.sub("", label), label), []).append(op)
    gains = {label: sum(_saved(step, op) for op in ops) for label, ops in alike.items()}
    sizes = {label: _kept_bytes(step, ops) for label, ops in alike.items()}
    fitting = []
    for label in sorted(alike, key=lambda label: sizes[label] / gains[label]):
        if sizes[label] <= spare:
            fitting.append(label)
            spare -= sizes[label]
    return {label: alike[label] for label in sorted(fitting, key=lambda label: -gains[label])[:_MOST_NAMED]}


def _label(step: Step, op: OpEstimate) -> str:
    """A line may hold several matmuls, which their weights tell apart, or else their shapes."""
    origins = step.scopes.origins
    matmuls = [node.instruction for node in step.nodes(op) if node.opcode in opcodes.MATMUL]
    told = next((each for each in matmuls if source_location(each)), op.instruction)
    source, scope = origins.source(told), step.scopes.of(op.instruction).brief
    names = (origins.argument(Value(operand)) for matmul in matmuls for operand in matmul.operands)
    if weight := next(filter(None, names), ""):
        what = f"the matmul with {weight}"
    else:
        what = f"the matmul that gives {matmuls[0].shape.bare}" if matmuls else "the kernel"
    return what + (f" in {scope}" if scope else "") + (f" at {source}" if source else "")


def _keeping_seconds(step: Step, op: OpEstimate) -> float:
    """The forward pass writes the result for the backward one to read."""
    return 2 * _result_bytes(step, op) / step.machine.hbm_rate


def _saved(step: Step, op: OpEstimate) -> float:
    return op.runs * (op.cost.seconds - _keeping_seconds(step, op))


def _kept_bytes(step: Step, ops: Iterable[OpEstimate]) -> int:
    """Each run's result must last from the forward pass to the backward one."""
    return sum(op.runs * _result_bytes(step, op) for op in ops)


def _result_bytes(step: Step, op: OpEstimate) -> int:
    """A fusion may give more, or only a sum of it. What it rounds at once is kept rounded."""
    nodes = step.nodes(op)
    if not (results := [node for node in nodes if node.opcode in opcodes.MATMUL]):
        return stored_bytes(op.instruction.shape)
    results += [node for node in nodes if node.opcode == "convert" and node.operands[0] is results[-1]]
    return results[-1].shape.unpadded_bytes


def by_the_compiler(step: Step) -> Iterator[Flaw]:
    if clones := _clones(step):
        yield Flaw(
            "recomputation",
            clones[0].instruction,
            f"The compiler ran short of HBM, so it repeats {clones[0].name}"
            + (f" and {len(clones) - 1} other ops" if len(clones) > 1 else ""),
            "Free some HBM, with a smaller batch, more sharding or offloading, and it will stop.",
            scaled(clones, 0),
            others=tuple(op.instruction for op in clones[1:]),
        )


def _clones(step: Step) -> list[OpEstimate]:
    repeats = set(repeats_among([op.instruction for op in step.estimate.ops]))
    return [op for op in step.ops if op.instruction in repeats]
