"""How much work a module is, roughly, to tell a step from the initialisation whose text is longer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hlotool.analysis.loops import TripCounts
from hlotool.hlo import HloError, Instruction, Module, opcodes, parse
from hlotool.hlo.attributes import convolution_labels
from hlotool.inputs import raw
from hlotool.inputs.choice import Candidate
from hlotool.inputs.wrappers import normalise

# A TPU does about this many multiplications in the time that it reads one element.
_PRODUCTS_PER_READ = 100


def by_work(candidates: Sequence[Candidate], files: Sequence[Path]) -> list[Candidate]:
    """The candidates with their work as their size, each judged by its file."""
    if len(candidates) == 1:
        return list(candidates)
    return [replace(each, size=_work_in(file)) for each, file in zip(candidates, files, strict=True)]


def _work_in(file: Path) -> int:
    try:
        return _rough_work(parse(normalise(raw.decode(raw.read_bytes(file), None))))
    except (HloError, LookupError, ValueError):
        # A proto would cost a child process, and a damaged module is reported if it is chosen.
        return file.stat().st_size


def _rough_work(module: Module) -> int:
    """In multiplications: matmuls with their loops, and reading the arguments.

    Elementwise ops are left out, or the hundreds that make each random number would outweigh a small batch.
    """
    trips, runs = TripCounts(module), Counter({module.entry: 1})
    work = module.entry.root.shape.element_count
    work += _PRODUCTS_PER_READ * sum(parameter.shape.element_count for parameter in module.entry.parameters)
    for computation in reversed(module.callees_first((module.entry,))):
        for instruction in computation.instructions:
            work += runs[computation] * _products(instruction)
            count = (trips.of(instruction) or 1) if instruction.opcode == "while" else 1
            runs.update(dict.fromkeys(instruction.callees, runs[computation] * count))
    return work


def _products(instruction: Instruction) -> int:
    made = instruction.shape.element_count
    if instruction.opcode == "convolution":
        kernel = instruction.operands[1].shape.dims
        labels = convolution_labels(instruction).rhs
        return made * math.prod(size for size, label in zip(kernel, labels, strict=True) if label != "o")
    if instruction.opcode in opcodes.MATMUL:
        sizes = instruction.operands[0].shape.dims
        return made * math.prod(sizes[d] for d in instruction.ints("lhs_contracting_dims"))
    if instruction.opcode == "custom-call" and instruction.mentions("tpu_custom_call"):
        return _PRODUCTS_PER_READ * sum(operand.shape.element_count for operand in instruction.operands)
    return made if instruction.opcode == "while" else 0
