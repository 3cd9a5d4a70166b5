"""A v5p training step, op by op."""

import csv
import json
from dataclasses import dataclass, replace

import numpy as np

import hlotool
from calibration.fitting import table
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Instruction
from hlotool.machine.fitting import Measurements, fit
from hlotool.machine.machine import resolve_machine

_CONSTANTS = (
    "mxu_efficiency",
    "hbm_efficiency",
    "hbm_write_efficiency",
    "tensorcore_link_efficiency",
    "collective_launch_seconds",
)
# No other chip has a profile with fusion bodies, so all take these from v5p.
_SHARED = ("vector_overlap_loss", "strided_piece_seconds", "scatter_piece_seconds")


@dataclass(frozen=True)
class Op:
    instruction: Instruction
    runs: float
    seconds: float


def read_ops(shared):
    """The ops that the file describes whole, and their share of the measured time."""
    folder = shared / "data/profiles/v5p_4chip_maxtext_train_step"
    rootless = {name for name, _ in json.loads((folder / "case.json").read_text())["rebuild_problems"]}
    instructions = {i.name: i for i in hlotool.load(folder / "rebuilt.hlo").entry}
    with (folder / "measured.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    ops = [
        Op(instructions.get(r["instruction"]), float(r["occurrences_per_run"]), float(r["median_us"]) * 1e-6)
        for r in rows
    ]
    whole = [
        op
        for op in ops
        if op.instruction and op.instruction.name not in rootless and _is_whole(op.instruction)
    ]
    return whole, sum(op.runs * op.seconds for op in whole) / sum(op.runs * op.seconds for op in ops)


def _is_whole(instruction):
    """A kernel has no body there, and how long a done waits depends on the schedule, which is missing."""
    is_kernel = instruction.string("custom_call_target") == "tpu_custom_call"
    return not is_kernel and "-done" not in instruction.name and not instruction.opcode.endswith("-done")


def costs(ops, chip):
    both = resolve_machine(4, chip=chip, topology="2x2x1")
    # The two halves of a megacore fusion run side by side, one on each core.
    models = {False: CostModel(both), True: CostModel(replace(both, collectives="coprocessor"))}
    return [models["in_megacore_fusion" in op.instruction.name].op(op.instruction) for op in ops]


def predict(ops, chip):
    """What a profile shows of a start is the time for which it holds the TensorCore."""
    held = [
        c.transfer.lead_seconds if c.phase == "start" and c.transfer else c.seconds for c in costs(ops, chip)
    ]
    return np.maximum(held, 1e-9)


def _weighted_error(ops, predicted):
    wrong = sum(op.runs * abs(seconds - op.seconds) for op, seconds in zip(ops, predicted, strict=True))
    return wrong / sum(op.runs * op.seconds for op in ops)


def _fit(ops, chip):
    time = np.array([op.runs * op.seconds for op in ops])
    weights = np.sqrt(time / time.max())
    seconds = np.maximum([op.seconds for op in ops], 1e-9)
    return fit(chip, _CONSTANTS + _SHARED, Measurements(lambda c: predict(ops, c), seconds, weights))


def calibrate(shared, constants):
    ops, share = read_ops(shared)
    chip = constants.chip("v5p")
    halves = ops[0::2], ops[1::2]
    crossed = [
        predict(scored, replace(chip, **_fit(fitted, chip))) for scored, fitted in (halves, halves[::-1])
    ]
    values, source = _fit(ops, chip), f"fitted to {len(ops)} ops of a v5p training step (openxla/xprof)"
    constants.set("v5p", {name: values[name] for name in _CONSTANTS}, source)
    constants.set("common", {name: values[name] for name in _SHARED}, source)
    chip = constants.chip("v5p")
    roofline = [
        max(c.matmul_flops / chip.peak_bf16_flops, c.hbm_bytes / chip.hbm_bandwidth) for c in costs(ops, chip)
    ]
    row = (
        f"{len(ops)} | {share:.0%} | {_weighted_error(halves[0] + halves[1], np.concatenate(crossed)):.1%} "
        f"| {_weighted_error(ops, predict(ops, chip)):.1%} | {_weighted_error(ops, roofline):.1%}"
    )
    return table(
        ["ops", "share of the step", "error, each half fitted on the other", "fitted on all", "roofline"],
        [row],
    )
