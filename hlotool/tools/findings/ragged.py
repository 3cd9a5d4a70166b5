"""A ragged_dot that the compiler has expanded into a product of every row with every group."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.hlo.sources import op_name
from hlotool.tools.findings.step import Flaw, Step, lasting

_REMEDY = "Use a grouped matmul kernel, such as gmm of jax.experimental.pallas.ops.tpu.megablox."


def dense_ragged_dots(step: Step) -> Iterator[Flaw]:
    for work, ops in step.matmuls:
        groups = round(work.matmuls[0].batch)
        if not work.main or work.main.opcode != "convolution" or groups == 1:
            continue
        if "/ragged_dot" in op_name(work.main.instruction):
            for op in ops:
                title = f"{op.name} does a ragged_dot by multiplying every row with all {groups} groups"
                costs = lasting(op, max(op.cost.mxu_seconds / groups, op.cost.hbm_seconds))
                yield Flaw("dense-ragged-dot", op.instruction, title, _REMEDY, costs)
