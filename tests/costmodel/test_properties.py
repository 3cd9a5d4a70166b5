"""What must hold of every costed opcode, on random shapes and chips."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest

from hlotool.costmodel import work
from hlotool.costmodel.model import CostModel
from hlotool.costmodel.network import ALGORITHMS
from hlotool.hlo import opcodes
from hlotool.machine.machine import resolve_machine
from tests.costmodel.opcode_cases import COMPUTATIONS, DEVICES, cases
from tests.fixtures.hlo_text import scheduled

SEEDS = range(7)
CHIPS = ("v2", "v3", "v4", "v5e", "v5p", "v6e", "7x")
EDGES = (1, 2, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# These cost what they call. A custom call is a kernel, a library routine, or listed as not modelled.
NO_RULE_OF_THEIR_OWN = opcodes.CONTROL_FLOW | opcodes.WRAPS | {"custom-call"}


@cache
def instructions(sizes, dtype):
    """Each case with its instruction, all in one module."""
    found, lines, parameters = list(cases(*sizes, dtype)), [], 0
    for number, case in enumerate(found):
        names = [f"p{parameters + n}" for n in range(len(case.operands))]
        lines += [
            f"{name} = {shape} parameter({name[1:]})"
            for name, shape in zip(names, case.operands, strict=True)
        ]
        parameters += len(names)
        attributes = case.attributes.replace("channel_id=1", f"channel_id={number}")
        lines.append(
            f"op{number} = {case.result} {case.opcode}({', '.join(names)}), {attributes}".rstrip(", ")
        )
        if case.opcode in opcodes.POINT_TO_POINT:
            result = "token[]" if case.opcode == "send" else case.result.replace("u32[], ", "")
            lines.append(f"done{number} = {result} {case.opcode}-done(op{number}), channel_id={number}")
    module = scheduled(*lines, devices=DEVICES, computations=COMPUTATIONS)
    named = {instruction.name: instruction for instruction in module.entry}
    return [(case, named[f"op{number}"]) for number, case in enumerate(found)]


def draw(seed):
    """Sizes are as often on the edge of a tile as anywhere."""
    rng = random.Random(seed)
    sizes = tuple(rng.choice([rng.choice(EDGES), int(2 ** rng.uniform(0, 14))]) for _ in range(3))
    return (
        sizes,
        rng.choice(["bf16", "f32", "s8", "s32"]),
        resolve_machine(DEVICES, chip=CHIPS[seed % len(CHIPS)]),
    )


@cache
def times(sizes, dtype, machine):
    model = CostModel(machine)
    return [(case, model.op(op).seconds) for case, op in instructions(sizes, dtype)]


def test_every_opcode_is_free_or_has_a_case():
    covered = {case.opcode for case in cases(8, 8, 8, "f32")}
    assert covered == set(opcodes.ROWS) - opcodes.FREE - NO_RULE_OF_THEIR_OWN
    assert set(work.RULES) - opcodes.FREE - {"input"} <= covered
    assert set(ALGORITHMS) == opcodes.COLLECTIVE


@pytest.mark.parametrize("seed", SEEDS)
def test_every_case_is_modelled_and_counts_its_flops(seed):
    sizes, dtype, machine = draw(seed)
    model = CostModel(machine)
    for case, instruction in instructions(sizes, dtype):
        cost = model.op(instruction)
        assert (cost.unmodelled, cost.matmul_flops) == (None, pytest.approx(case.flops)), case


@pytest.mark.parametrize("seed", SEEDS)
def test_no_time_is_under_the_roofline(seed):
    sizes, dtype, machine = draw(seed)
    chip, model = machine.chip, CostModel(machine)
    peak = machine.peak_flops * (chip.int8_speedup if dtype == "s8" else 1)
    for case, op in instructions(sizes, dtype):
        size = case.least_bytes or sum(each.shape.unpadded_bytes for each in (op, *op.operands))
        floor = max(case.flops / peak, size * machine.devices_per_chip / chip.hbm_bandwidth)
        assert model.op(op).seconds >= floor > 0, case


@pytest.mark.parametrize(
    ("sizes", "dtype", "machine"),
    [
        *map(draw, SEEDS),
        ((2923, 3176, 1), "s8", resolve_machine(DEVICES, chip="v2")),  # a gather from one row
        ((4096, 8, 1), "bf16", resolve_machine(DEVICES, chip="v6e")),  # products with one column
    ],
)
def test_one_more_of_a_size_makes_no_cliff(sizes, dtype, machine):
    """Spilling into one more tile may double the work, and leaving the scalar unit starts a pipeline."""
    for axis in range(3):
        grown = tuple(size + 1 if n == axis else size for n, size in enumerate(sizes))
        pairs = zip(times(sizes, dtype, machine), times(grown, dtype, machine), strict=True)
        for (case, before), (_, after) in pairs:
            assert 0.9 * before <= after <= 2.1 * before + 1.1 * machine.chip.op_seconds, (case, axis)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("more", ["hbm_bandwidth", "link_bandwidth", "core_vmem_bytes", "vmem_limit"])
def test_a_better_machine_is_never_slower(seed, more):
    sizes, dtype, machine = draw(seed)
    if more == "vmem_limit":
        better = replace(machine, vmem_limit=min(2 * machine.vmem_limit, machine.chip.core_vmem_bytes))
    else:
        better = replace(machine, chip=replace(machine.chip, **{more: 2 * getattr(machine.chip, more)}))
    for (case, before), (_, after) in zip(
        times(sizes, dtype, machine), times(sizes, dtype, better), strict=True
    ):
        assert after <= before * (1 + 1e-9), case


@pytest.mark.parametrize("chip", ["v4", "v5e"])
def test_a_top_k_grows_smoothly_into_a_sort(chip):
    model = CostModel(resolve_machine(1, chip=chip))
    counts = [round(1.1**n) for n in range(30, 95)]
    tops = [f"t{k} = (f32[128,{k}], s32[128,{k}]) topk(x), k={k}" for k in counts]
    seconds = [model.op(op).seconds for op in scheduled("x = f32[128,8192] parameter(0)", *tops).find("topk")]
    assert all(before <= after <= 1.15 * before for before, after in pairwise(seconds))
    assert seconds[-1] < 1.05 * seconds[-10]
