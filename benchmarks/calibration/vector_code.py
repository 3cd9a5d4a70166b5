"""The vector unit, against the code that the TPU compiler emits. Needs libtpu.

A TensorCore issues one bundle of instructions a cycle, in an order that the compiler fixes. So a fusion
without inner loops takes at least its bundles times its steps.
"""

import importlib.util
import math
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import hlotool
from calibration.fitting import median_and_worst, table
from hlotool.machine.fitting import rounded

_CHIPS = ("v4", "v5e", "v5p", "v6e", "7x")
_SHAPE = (512, 1024)


def _programs():
    """Each is one fusion, with more to compute than to load. The model's counts come from single opcodes."""
    import jax
    import jax.numpy as jnp

    def backward(function):
        return lambda x, y: jax.vjp(function, x)[1](y)[0]

    def adam(x, y):
        x, y = x.astype("float32"), y.astype("float32")
        return x - 0.01 * ((0.9 * y + 0.1 * x) / (jnp.sqrt(0.99 * x + 0.01 * y * y) + 1e-8) + 0.1 * x)

    return {
        "GELU": lambda x, y: jax.nn.gelu(x) * y,
        "GELU, backward": backward(jax.nn.gelu),
        "exact GELU": lambda x, y: jax.nn.gelu(x, approximate=False) * y,
        "SiLU, backward": backward(jax.nn.silu),
        "AdamW": adam,
        "softplus": lambda x, y: jax.nn.softplus(x) * y,
        "capped logits": lambda x, y: jnp.exp(30 * jnp.tanh(x.astype("float32") / 30) - y).sum(-1),
        "rotation": lambda x, y: x * jnp.cos(y),
    }


def _cycles(chip, program):
    """A core's cycles in the compiler's code, and in the model if every slot were filled."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        flags = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text --xla_jf_dump_llo_pass_label_regex=final.*"
        operands = [jax.ShapeDtypeStruct(_SHAPE, "bfloat16")] * 2
        with mock.patch.dict(os.environ, LIBTPU_INIT_ARGS=flags):  # these aren't options of one compile
            text = hlotool.dump(program, *operands, stage="compiled", chip=chip.name)
        estimate = hlotool.estimate(hlotool.parse(text), chip=replace(chip, vector_efficiency=1.0))
        op = max(estimate.ops, key=lambda op: op.cost.vpu_seconds)
        (slots,) = Path(folder).glob(f"*-{op.instruction.name}-*-final_hlo-static-per-bundle-utilization.txt")
        bundles = len(slots.read_text().partition("UTILIZATION:")[2].strip().splitlines())
    steps = math.prod(map(int, op.instruction.backend_config["window_config"]["iteration_bounds"]))
    return bundles * steps / estimate.machine.compute_cores, op.cost.vpu_seconds * chip.clock_hz


def calibrate(constants):
    if not importlib.util.find_spec("libtpu"):
        return "Skipped: this needs libtpu (pip install '.[tpu]')."
    programs = _programs()
    cycles = {chip: [_cycles(constants.chip(chip), each) for each in programs.values()] for chip in _CHIPS}
    theirs, ideal = zip(*(pair for pairs in cycles.values() for pair in pairs), strict=True)
    efficiency = rounded(min(statistics.median(a / b for a, b in zip(ideal, theirs, strict=True)), 1.0))
    source = f"fitted to the code that libtpu emits for {len(theirs)} fusions"
    constants.set("common", {"vector_efficiency": efficiency}, source)
    rows = [
        " | ".join([name, *(f"{ours / efficiency / code:.2f}" for code, ours in pairs)])
        for name, *pairs in zip(programs, *cycles.values(), strict=True)
    ]
    summary = median_and_worst([each / efficiency for each in ideal], theirs)
    return f"{table(['hlotool / the code', *_CHIPS], rows)}\n\n{table(['median error', 'worst'], [summary])}"
