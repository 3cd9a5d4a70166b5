"""Matmul time across scoped VMEM limits, beside the TPU compiler's own estimate. Needs libtpu."""

import importlib.util
import math
import re

from scipy.stats import kendalltau

import hlotool
from calibration.fitting import table

_LIMITS_MIB = (4, 8, 16, 32, 64, 96)
# In the first, the compiler can keep an operand whole in the VMEM that the limit leaves.
_CASES = [
    ("v6e", (8192, 4096, 4096)),
    ("v6e", (16384, 8192, 8192)),
    ("v5e", (16384, 8192, 8192)),
    ("7x", (16384, 8192, 8192)),
]


def _matmul(a, b):
    return a @ b


def _row(chip, m, k, n):
    import jax

    operands = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(m, k), (k, n)]]
    raw = hlotool.parse(hlotool.dump(_matmul, *operands, stage="lowered", chip=chip.name))
    limits = [f"{mib}MiB" for mib in _LIMITS_MIB if mib << 20 < chip.core_vmem_bytes]
    cycles, ours = [], []
    for limit in limits:
        text = hlotool.dump(_matmul, *operands, stage="compiled", chip=chip.name, vmem_limit=limit)
        cycles.append(max(map(int, re.findall(r'"estimated_cycles":"(\d+)"', text))))
        # From the uncompiled module, so that the tiles are our own choice.
        ours.append(hlotool.estimate(raw, chip=chip, vmem_limit=limit).step_seconds)
    theirs, ours = ([value / series[-1] for value in series] for series in (cycles, ours))
    tau = kendalltau(theirs, ours).statistic
    cells = [" ".join(f"{value:.2f}" for value in series) for series in (theirs, ours)]
    return (
        f"{chip.name} {m}x{k}x{n} | {cells[0]} | {cells[1]} | {'flat' if math.isnan(tau) else f'{tau:.2f}'}"
    )


def compare(constants):
    if not importlib.util.find_spec("libtpu"):
        return "Skipped: this needs libtpu (pip install '.[tpu]')."
    rows = [_row(constants.chip(name), *shape) for name, shape in _CASES]
    limits = ", ".join(map(str, _LIMITS_MIB))
    headings = ["bf16 matmul", "compiler's cycles", "hlotool", "Kendall's tau"]
    return f"At {limits} MiB, up to the chip's VMEM, relative to the last. A roofline is flat.\n\n" + table(
        headings, rows
    )
