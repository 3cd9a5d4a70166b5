"""Whatever else takes much of the step, though it neither fills the MXU nor HBM's bandwidth."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import Instruction
from hlotool.hlo.sources import op_name
from hlotool.tools.findings.routines import ROUTINES, SPLITTING, routine_of
from hlotool.tools.findings.step import Costs, Flaw, Step, lasting

_MUCH = 0.2  # of the step
_FAR = 3  # times what its FLOPs or its bytes take
_LEAST_SECONDS = 2e-5  # in any shorter step, starting its ops is most of the time

_CAUSES = {
    "kernel": ("kernels", "Try other blocks, or do less vector work in the kernel."),
    "vector": (
        "vector work",
        "The vector unit is the limit: compute in bf16, with fewer divisions, transcendentals "
        "and random bits.",
    ),
    "start": (
        "starting small ops",
        "Do more at once: jax.vmap in place of a loop, a larger batch, or jax.lax.scan's unroll.",
    ),
    "transfer": ("work that compute waits for", "Give the TensorCore something independent to do meanwhile."),
}


def slow_ops(step: Step, explained: Costs) -> Iterator[Flaw]:
    slow = [
        op
        for op in step.estimate.ops
        if op.instruction not in explained and op.step_seconds > _FAR * op.runs * _least(op)
        if not op.cost.transfer or op.cost.resource == "sparsecore"
    ]
    if step.share_of(slow) < _MUCH or step.estimate.step_seconds < _LEAST_SECONDS:
        return
    by_cause: dict[str, list[OpEstimate]] = {}
    for op in sorted(slow, key=lambda op: -op.step_seconds):
        by_cause.setdefault(_cause(step, op), []).append(op)
    if "fft" in by_cause:  # it is why the numbers are complex
        by_cause["fft"] += by_cause.pop(SPLITTING, [])
    largest = max(by_cause.values(), key=step.share_of)
    for cause, ops in by_cause.items():
        if ops is largest or step.share_of(ops) >= _MUCH:
            yield _flaw(step, ops, *(_CAUSES.get(cause) or (f"the {cause}", ROUTINES[cause])))


def _flaw(step: Step, ops: list[OpEstimate], what: str, remedy: str) -> Flaw:
    costs: dict[Instruction, OpCost] = {}
    for op in ops:
        costs |= lasting(op, _least(op))
    where = ops[0].name + (f" and {len(ops) - 1} more" if len(ops) > 1 else "")
    title = f"{step.share_of(ops):.0%} of the step goes on {what} ({where}), far from any roofline"
    others = tuple(op.instruction for op in ops[1:])
    return Flaw("slow-op", ops[0].instruction, title, remedy, costs, others=others, is_bound=True)


def _least(op: OpEstimate) -> float:
    return max(op.cost.mxu_seconds, op.cost.hbm_seconds)


def _cause(step: Step, op: OpEstimate) -> str:
    if routine := routine_of(step, op):
        return routine[0]
    # The compiler expands some into loops of other ops, which keep JAX's name.
    primitive = op_name(step.scopes.origins.described(op.instruction)).rpartition("/")[2].replace("_", "-")
    if named := next((name for name in ROUTINES if primitive.startswith(name)), None):
        return named
    if op.cost.is_kernel:
        return "kernel"
    if not op.cost.core_seconds:
        return "transfer"
    return "vector" if 2 * op.cost.vpu_seconds > op.seconds else "start"
