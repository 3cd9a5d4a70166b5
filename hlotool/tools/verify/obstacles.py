"""What keeps a module from running on a CPU. Imports no JAX."""

from __future__ import annotations

from collections.abc import Callable

from hlotool.analysis.loops import TripCounts
from hlotool.hlo import Computation, Instruction, Module, opcodes
from hlotool.hlo.attributes import is_elided
from hlotool.hlo.stages import device_count
from hlotool.units import brief_bytes, brief_flops
from hlotool.xla.markers import is_marker

MOST_DEVICES = 64
MOST_BYTES = 2 << 30
MOST_FLOPS = 2e11

_CPU_ROUTINES = ("TopK", "lapack_")


def _target(instruction: Instruction) -> str:
    return instruction.string("custom_call_target") if instruction.opcode == "custom-call" else ""


def _is_foreign(instruction: Instruction) -> bool:
    target = _target(instruction)
    return bool(target) and not target.startswith(_CPU_ROUTINES) and not is_marker(instruction)


_OBSTACLES: list[tuple[Callable[[Instruction], bool], str]] = [
    (lambda i: _target(i) == "tpu_custom_call", "is a TPU kernel, which can't run on a CPU"),
    (is_elided, "is a constant whose values were elided; dump with --xla_dump_large_constants"),
    (_is_foreign, "is a custom call to {target}, which a CPU doesn't have"),
    (lambda i: i.opcode in opcodes.RANDOM, "draws other random numbers on each run"),
    (lambda i: i.opcode in opcodes.SIDE_EFFECTING, "talks to the host or to another slice"),
    (lambda i: any(leaf.dynamic for leaf in i.shape.leaves()), "has a dynamic shape"),
]


def obstacle(module: Module) -> str | None:
    """Why `module` can't be run here, if it can't."""
    instructions = [i for computation in module.callees_first((module.entry,)) for i in computation]
    for applies, reason in _OBSTACLES:
        if found := next(filter(applies, instructions), None):
            return f"{found.name} {reason.format(target=_target(found))}"
    excess = _excess(module)
    return excess and f"it is too large to run: {excess}. Verify the same program at a smaller size"


def _excess(module: Module) -> str | None:
    devices = device_count(module)
    if devices > MOST_DEVICES:
        return f"{devices} devices, and the limit is {MOST_DEVICES}"
    if (size := _bytes_needed(module) * devices) > MOST_BYTES:
        return f"{brief_bytes(size)}, and the limit is {brief_bytes(MOST_BYTES)}"
    if (flops := _matmul_flops(module) * devices) > MOST_FLOPS:
        return f"{brief_flops(flops)}, and the limit is {brief_flops(MOST_FLOPS)}"
    return None


def _bytes_needed(module: Module) -> int:
    """In f64: the arguments, two sets of results, and a few of the largest arrays in between."""
    entry = module.entry
    arrays = (i for i in module.instructions() if i.opcode not in opcodes.FREE)
    largest = max((leaf.element_count for i in arrays for leaf in i.shape.leaves()), default=0)
    arguments = sum(parameter.shape.element_count for parameter in entry.parameters)
    return 8 * (2 * arguments + 4 * entry.root.shape.element_count + 4 * largest)


def _matmul_flops(module: Module) -> float:
    """A rough count: a matmul of m x k by k x n does 2 * sqrt(mk * kn * mn)."""
    trips = TripCounts(module)
    totals: dict[Computation, float] = {}
    for computation in module.callees_first((module.entry,)):
        total = 0.0
        for i in computation:
            if i.opcode in opcodes.MATMUL:
                lhs, rhs = (operand.shape.element_count for operand in i.operands[:2])
                depth = [i.operands[0].shape.dims[d] for d in i.ints("lhs_batch_dims")]
                total += 2 * (lhs * rhs * i.shape.element_count / max([1, *depth])) ** 0.5
            runs = (trips.of(i) or 1) if i.opcode == "while" else 1
            total += runs * sum(totals[callee] for callee in i.callees)
        totals[computation] = total
    return totals[module.entry]
