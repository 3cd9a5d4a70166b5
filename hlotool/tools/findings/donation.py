"""Arguments that the step updates or returns, but whose memory it may not take."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from hlotool.analysis.aliasing import Path, arrays_of, donated_arguments, written_operands
from hlotool.analysis.arguments import Argument, arguments_of
from hlotool.analysis.values import COPIES, Value, local_origin
from hlotool.costmodel.layouts import HOST
from hlotool.costmodel.memory import peak_memory
from hlotool.hlo import Instruction, Shape, opcodes
from hlotool.tools.findings.copies import move_of
from hlotool.tools.findings.step import Flaw, Rebuild, Step, scaled
from hlotool.tools.findings.trials import donating
from hlotool.units import brief_bytes

_LEAST_BYTES = 1 << 20  # in all
_LEAST_BYTES_IF_NOT_COPIED = 1 << 24
_SAME_VALUES = opcodes.REARRANGES | COPIES | {"convert"}
_NAME = re.compile(r"arg(?:ument)?s[\[_](?P<place>\d+)|(?!Arg_\d|param(?:_\d+)?$)(?P<keyword>[A-Za-z_]\w*)")
_MOST_NAMED = 8


def undonated(step: Step) -> Iterator[Flaw]:
    pairs, module = _replaced(step), step.estimate.module
    arguments = sorted(pairs.values(), key=lambda argument: -argument.shape.size_bytes)
    size, values = sum(each.shape.size_bytes for each in arguments), {each.value for each in arguments}
    copies = [
        op
        for op in step.ops
        if op.instruction.computation is module.entry and move_of(op)
        if local_origin(Value(op.instruction.operands[0])) in values
        if _alike(op.instruction.shape, op.instruction.operands[0].shape)
    ]
    if size < (_LEAST_BYTES if copies else _LEAST_BYTES_IF_NOT_COPIED):
        return
    rebuild = Rebuild(donated={output: _path(argument) for output, argument in pairs.items()})
    freed = step.estimate.peak_hbm_bytes - peak_memory(donating(module, rebuild)).peak_bytes
    first, others = arguments[0], f" and {len(arguments) - 1} more" if len(arguments) > 1 else ""
    named = [*(op.instruction for op in copies), *(each.value.instruction for each in arguments)]
    yield Flaw(
        "undonated",
        named[0],
        f"The step updates its argument {first.name}{others}, {brief_bytes(size)}, without donation, so it "
        + ("copies that first" if copies else "holds the old and the new"),
        f"If the caller no longer needs the old value, donate it: {_keywords(arguments)}.",
        scaled(copies, 0),
        max(freed, 0),
        tuple(named[1:]),
        rebuild=None if step.is_compiled else rebuild,
    )


def _replaced(step: Step) -> dict[Path, Argument]:
    """Each output that is a new value of an argument, and could take its place."""
    module = step.estimate.module
    donated = donated_arguments(module)
    taken = set(donated.values())
    free = {
        a.value: a for a in arguments_of(module) if _path(a) not in taken and a.shape.memory_space != HOST
    }
    shapes, pairs = {argument.shape.bare for argument in free.values()}, {}
    for path, shape in arrays_of(module.entry.root.shape):
        if path in donated or shape.size_bytes < 1 << 12 or shape.bare not in shapes:
            continue
        output = [Value(module.entry.root, path)]
        # Any elementwise result could take the place, but few are meant to: only a lack of memory says so.
        makers = step.flow.origins(output, lambda each: each.operands if each.opcode in _SAME_VALUES else ())
        if step.estimate.fits_hbm and not any(_is_update(maker) for maker, _ in makers):
            continue
        origins = step.flow.origins(output, _earlier_values)
        if old := next((v for v in origins if v in free and _alike(free[v].shape, shape)), None):
            pairs[path] = free.pop(old)
    return pairs


def _is_update(maker: Instruction) -> bool:
    return maker.opcode in ("add", "parameter", "select", "subtract") or bool(written_operands(maker))


def _earlier_values(instruction: Instruction) -> Iterable[Instruction]:
    if instruction.opcode in opcodes.ELEMENTWISE or instruction.opcode in _SAME_VALUES:
        return instruction.operands
    return [instruction.operands[operand[0]] for _, operand in written_operands(instruction)]


def _alike(a: Shape, b: Shape) -> bool:
    return (a.bare, a.size_bytes, a.minor_to_major) == (b.bare, b.size_bytes, b.minor_to_major)


def _path(argument: Argument) -> Path:
    return argument.value.instruction.parameter_number, *argument.value.path


def _keywords(arguments: list[Argument]) -> str:
    """JAX names a leaf after its argument, or after `*args` and its place there."""
    found = [_NAME.match(argument.name) for argument in arguments]
    if all(each and each["place"] for each in found):
        return f"jax.jit(..., donate_argnums={tuple(sorted({int(each['place']) for each in found if each}))})"
    if all(each and each["keyword"] for each in found):
        names = tuple(sorted({each["keyword"] for each in found if each}))
        return f"jax.jit(..., donate_argnames={names}), or by place with donate_argnums"
    leaves = ", ".join(map(str, sorted(_path(argument)[-1] for argument in arguments)[:_MOST_NAMED]))
    return f"jax.jit's donate_argnums, for what holds leaf {leaves} of the flattened arguments"
