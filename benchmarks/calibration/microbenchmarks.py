"""Published measurements of single ops: matmuls, copies and collectives."""

import csv
import re
from dataclasses import dataclass

import hlotool
from calibration.fitting import median_and_worst, table
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Instruction
from hlotool.machine.fitting import Measurements, fit
from hlotool.machine.machine import resolve_machine

HOST_TIMED = "R-Oliver/tpu-perf-model"
RECIPES = "AI-Hypercomputer/tpu-recipes"
PEDIA = "yangwhale/gpu-tpu-pedia"
ALL_REDUCE = "yykzjh/tpu-microbenchmark"
_SHORTEST_SECONDS = 100e-6
_SECONDS = {"us": 1e-6, "ms": 1e-3}
_MATMUL_CONSTANTS = (
    "mxu_efficiency",
    "hbm_efficiency",
    "hbm_write_efficiency",
    "overlap_loss",
    "tile_seconds",
)


@dataclass(frozen=True)
class Case:
    label: str
    op: Instruction
    seconds: float
    flops: float = 0
    size_bytes: float = 0
    machine: tuple = ()

    def predict(self, chip):
        machine = resolve_machine(self.op.computation.module.num_partitions, chip=chip, **dict(self.machine))
        return CostModel(machine).op(self.op).seconds

    def roofline(self, chip):
        devices = 1 if chip.megacore else chip.cores
        speedup = chip.int8_speedup if self.op.operands[0].shape.dtype == "s8" else 1
        return devices * max(
            self.flops / (chip.peak_bf16_flops * speedup), self.size_bytes / chip.hbm_bandwidth
        )


def read_rows(shared):
    with (shared / "data/microbenchmarks.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def _select(rows, **wanted):
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def _root(*lines, devices=1):
    adder = "add { x = f32[] parameter(0)\n y = f32[] parameter(1)\n ROOT s = f32[] add(x, y) }"
    body = "\n".join(lines)
    return hlotool.parse(f"HloModule m, num_partitions={devices}\n{adder}\nENTRY e {{\n{body}\n}}").entry.root


def matmul_case(row, floor=0.0):
    m, n, k = map(int, re.findall(r"\d+", row["shape"]))
    operand, _, result = row["dtype"].partition("->")
    dot = _root(
        f"a = {operand}[{m},{k}] parameter(0)",
        f"b = {operand}[{k},{n}] parameter(1)",
        f"c = {result or operand}[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
    )
    flops, value = 2 * m * n * k, float(row["value"])
    seconds = flops / (value * 1e12) if row["unit"] == "TFLOP/s" else value * _SECONDS[row["unit"]] - floor
    size = sum(value.shape.unpadded_bytes for value in (dot, *dot.operands))
    limit = (("vmem_limit", "64MiB"),) if "64 MiB" in row["notes"] else ()
    return Case(row["shape"], dot, seconds, flops, size, limit)


def host_timed_matmuls(rows, chip_name):
    (floor,) = _select(rows, chip=chip_name, op="launch_floor")
    found = _select(rows, chip=chip_name, op="gemm", source_repo=HOST_TIMED)
    cases = [matmul_case(row, float(floor["value"]) * 1e-6) for row in found]
    return [case for case in cases if case.seconds >= _SHORTEST_SECONDS]


def _fit(chip, names, cases):
    return fit(
        chip,
        names,
        Measurements(lambda c: [case.predict(c) for case in cases], [case.seconds for case in cases]),
    )


def _score(label, chip, cases):
    measured = [case.seconds for case in cases]
    ours = median_and_worst([case.predict(chip) for case in cases], measured)
    return (
        f"{label} | {len(cases)} | {ours} | {median_and_worst([c.roofline(chip) for c in cases], measured)}"
    )


def calibrate_matmuls(rows, constants):
    lines = []
    for name in ("v5e", "v6e"):
        cases = host_timed_matmuls(rows, name)
        fitted = _fit(constants.chip(name), _MATMUL_CONSTANTS, cases[0::2])
        constants.set(name, fitted, f"fitted to {len(cases[0::2])} matmuls ({HOST_TIMED})")
        lines.append(_score(f"{name}, odd rows (fitted on the even)", constants.chip(name), cases[1::2]))

    copies = []
    for row in _select(rows, chip="7x", op="hbm_copy"):
        size = int(row["bytes"])
        copy = _root(f"a = f32[{size // 4096},1024] parameter(0)", "b = copy(a)")
        copies.append(Case("copy", copy, 2 * size / (float(row["value"]) * 1e9), 0, 2 * size))
    fitted = _fit(constants.chip("7x"), ("hbm_efficiency", "op_seconds"), copies)
    constants.set("7x", fitted, f"fitted to {len(copies)} copies ({RECIPES})")
    sources = {
        source: [
            matmul_case(row)
            for row in _select(rows, chip="7x", op="gemm", timing="device", source_repo=source)
        ]
        for source in (RECIPES, PEDIA)
    }
    # The two sources disagree by 16%. Training steps and profiles agree with the slower, so it is fitted.
    large = [case for case in sources[RECIPES] if case.seconds >= _SHORTEST_SECONDS]
    fitted = _fit(constants.chip("7x"), ("mxu_efficiency",), large)
    constants.set("7x", fitted, f"fitted to {len(large)} matmuls ({RECIPES})")
    lines.append(_score(f"7x, {RECIPES} ({len(large)} in the fit)", constants.chip("7x"), sources[RECIPES]))
    lines.append(_score(f"7x, {PEDIA} (none in the fit)", constants.chip("7x"), sources[PEDIA]))
    f16 = [matmul_case(row) for row in _select(rows, chip="v4", op="gemm")]
    f16 = [case for case in f16 if case.seconds >= _SHORTEST_SECONDS]
    lines.append(_score("v4, f16 (none in the fit)", constants.chip("v4"), f16))
    return table(["matmuls", "rows", "median error", "worst", "roofline median", "worst"], lines)


def _all_gather(row):
    shard, whole = row["shape"].split(" -> ")
    devices = 16 if row["topology"] == "2x2x2" else 8
    # Each group is one core of each chip of a square.
    op = _root(
        f"a = {shard} parameter(0)",
        f"g = {whole} all-gather(a), dimensions={{0}}, channel_id=1, use_global_device_ids=true, "
        f"replica_groups=[{devices // 4},4]<=[{devices // 8},4,2]T(0,2,1)",
        devices=devices,
    )
    size = 6 * int(row["bytes"])
    machine = (("topology", row["topology"]), ("collectives", "sparsecore"))
    label = f"all-gather of {int(row['bytes']) >> 10:,} KiB shards, {row['topology']}"
    return Case(label, op, size / (float(row["value"]) * 1e9), 0, size, machine)


def _all_reduce(row):
    mode = "sparsecore" if "offload ON" in row["notes"] else "blocking"
    op = _root(
        f"a = f32[{int(row['bytes']) // 4}] parameter(0)",
        "r = all-reduce(a), to_apply=add, channel_id=1, use_global_device_ids=true, "
        "replica_groups=[2,8]<=[8,2]T(1,0)",
        devices=16,
    )
    machine = (("topology", row["topology"]), ("collectives", mode))
    return Case(
        f"all-reduce of 4 GiB, {mode}",
        op,
        float(row["value"]) * 1e-3,
        0,
        4 * 7 / 8 * int(row["bytes"]),
        machine,
    )


def calibrate_collectives(rows, constants):
    gathers = [_all_gather(row) for row in _select(rows, chip="7x", op="all_gather")]
    cases = gathers + [_all_reduce(row) for row in _select(rows, chip="7x", op="all_reduce")]
    names = ("link_efficiency", "tensorcore_link_efficiency", "sparsecore_launch_seconds")
    constants.set(
        "7x",
        _fit(constants.chip("7x"), names, cases),
        f"fitted to {len(cases)} collectives ({RECIPES}, {ALL_REDUCE})",
    )
    chip, lines = constants.chip("7x"), []
    for case in cases:
        # The roofline is a chip's bytes over the nominal rate of the links that the group can use.
        links = 2 if case.op.opcode == "all-gather" else 3
        roofline, ours = case.size_bytes / (links * chip.link_bandwidth), case.predict(chip)
        lines.append(
            f"{case.label} | {case.seconds * 1e6:,.0f} | {ours * 1e6:,.0f} | {ours / case.seconds - 1:+.1%} "
            f"| {roofline / case.seconds - 1:+.1%}"
        )
    return table(["7x", "measured, us", "hlotool, us", "error", "roofline"], lines)
