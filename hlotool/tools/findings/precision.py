"""Matmuls in a wider type than the rest of the run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlotool.costmodel.mxu import Matmul, speedup
from hlotool.hlo.shape import dtype_bits, is_float
from hlotool.hlo.sources import op_name
from hlotool.tools.analyze.matmuls import FP8, narrowed, operand_bits, quantising_bytes
from hlotool.tools.findings.step import Flaw, Step, lasting

_FP8_RUN = 0.1  # the share of matmul FLOPs with an FP8 operand from which a run counts as FP8
_WORTH_CASTING = 0.05  # of an op's time
# The compiler builds these from matmuls, in a precision that the user can't choose.
_ROUTINE = re.compile(r"/(?:jit\()?(?:cholesky|eigh|fft|geqrf|householder_product|lu|triangular_solve)\)?$")


def wide_matmuls(step: Step) -> Iterator[Flaw]:
    wants_fp8 = step.machine.chip.fp8_speedup > 1 and _is_fp8_run(step)
    for work, ops in step.matmuls:
        main, bits = work.matmuls[0], operand_bits(work)
        if work.main and _ROUTINE.search(op_name(work.main.instruction)):
            continue
        if bits >= 32:
            kind, dtype, extra = "f32-matmul", "bf16", 0.0
            what, remedy = _f32_advice(main, round(1 / speedup(main, step.machine)))
        elif bits == 16 and wants_fp8:
            kind, dtype, extra = "bf16-matmul", FP8, quantising_bytes(work) / step.machine.hbm_rate
            what = f"multiplies {main.lhs_dtype} by {main.rhs_dtype} in an FP8 run"
            remedy = "Quantise both operands, unless it is kept in bf16 for accuracy, as logits often are."
        else:
            continue
        now = min(step.core.cost(work).seconds, ops[0].seconds)
        saved = now - step.core.cost(narrowed(work, dtype)).seconds - extra
        if saved >= _WORTH_CASTING * now:
            for op in ops:
                costs = lasting(op, op.cost.seconds - saved)
                yield Flaw(kind, op.instruction, f"{op.name} {what}", remedy, costs)


def _f32_advice(matmul: Matmul, passes: int) -> tuple[str, str]:
    what = f"multiplies {matmul.lhs_dtype} by {matmul.rhs_dtype}"
    cast = "store its operands in bf16, with preferred_element_type=jnp.float32 to keep the sums in f32."
    if passes > 1:
        return (
            f"{what} at {matmul.precision} precision, in {passes} passes of the MXU",
            f"If accuracy allows, use the default precision and {cast}",
        )
    return f"{what}, reading twice the bytes that the MXU uses", f"The MXU rounds to bf16 anyway: {cast}"


def _is_fp8_run(step: Step) -> bool:
    total = narrow = 0.0
    for work, ops in step.matmuls:
        main, flops = work.matmuls[0], sum(op.runs * op.cost.matmul_flops for op in ops)
        total += flops
        if any(is_float(t) and dtype_bits(t) == 8 for t in (main.lhs_dtype, main.rhs_dtype)):
            narrow += flops
    return narrow > _FP8_RUN * total
