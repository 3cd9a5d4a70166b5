"""Undoes a compile for a CPU or GPU: its schedule, fusions, layouts, library calls and widening of bf16.

Evidence: benchmarks/other_backends.py compiles programs for the CPU, and compares each estimate with that
of the same program uncompiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hlotool.analysis.effects import main_computations
from hlotool.analysis.values import Value, local_origin
from hlotool.hlo import Builder, Instruction, Module, opcodes, stages
from hlotool.hlo.attributes import constant_values
from hlotool.passes.cleanup.dead_code import remove_dead_code
from hlotool.passes.cleanup.inlining import inline_calls
from hlotool.passes.cleanup.synchronous import make_synchronous
from hlotool.passes.cleanup.unfuse import unfuse
from hlotool.rewrite.replacing import replace_each

_ONLY_MOVES = (opcodes.MOVES | opcodes.COLLECTIVE | {"select"}) - opcodes.REDUCES - {"bitcast"}
_COMPUTES = opcodes.ELEMENTWISE | opcodes.MATMUL | opcodes.REDUCES | opcodes.UPDATES
_CONVOLUTION_ATTRIBUTES = ("window", "dim_labels", "feature_group_count", "batch_group_count")
_THREEFRY_ROTATIONS = (13, 15, 26, 6)  # an array only where the rounds are a loop, as on a CPU
_LOWERED_FOR_CPU = (
    "JAX lowered this for a CPU, whose random numbers and linear algebra take other times than a TPU's: "
    "use `hlotool dump`, or .trace(...).lower(lowering_platforms=('tpu',))."
)


def undone(module: Module) -> tuple[Module, list[str]]:
    """The module itself unless it was compiled for a CPU or GPU. For timing only: types and sums change."""
    backend = stages.other_backend(module)
    if not backend:
        return module, [_LOWERED_FOR_CPU] * _is_lowered_for_cpu(module)
    module = module.copy()
    make_synchronous(module)
    unfuse(module)
    inline_calls(module)
    narrowed = 0
    for computation in reversed(main_computations(module)):  # a loop's state is narrowed before its body
        replace_each(computation, _without_library_call)
        replace_each(computation, _uncombined)
        narrowed += replace_each(computation, _in_bf16) if backend == "CPU" else 0
    remove_dead_code(module)
    return module, [
        f"The module was compiled for a {backend}, so hlotool undid that compiler's fusions, layouts and "
        f"schedule{', and its widening of bf16 to f32 where that shows' if narrowed else ''}. Its other "
        "rewrites stay: `hlotool dump` or the before_optimizations stage is a truer input."
    ]


def _is_lowered_for_cpu(module: Module) -> bool:
    return any(
        op.string("custom_call_target").startswith("lapack_")
        if op.opcode == "custom-call"
        else op.shape.dims == (4,) and tuple(constant_values(op) or ()) == _THREEFRY_ROTATIONS
        for op in module.find("custom-call", "constant")
    )


def _without_library_call(call: Instruction) -> Instruction | None:
    """A cuBLAS or cuDNN call as a plain op, which fuses with its neighbours and needs no workspace."""
    if call.opcode != "custom-call" or len(call.operands) < 2:
        return None
    target, config = call.string("custom_call_target"), call.backend_config
    builder, shape = Builder(call.computation, like=call), next(call.shape.leaves(), call.shape)
    numbers = config.get("gemm_backend_config", config).get("dot_dimension_numbers")
    if target.startswith("__cublas") and numbers:
        dims: dict[str, Any] = {
            key.replace("dimensions", "dims"): list(map(int, d)) for key, d in numbers.items() if d
        }
        result = builder.op("dot", *call.operands[:2], shape=shape, **dims)
    elif target.startswith("__cudnn$conv") and target.endswith("Forward"):
        attributes: dict[str, Any] = {name: call.attr(name) for name in _CONVOLUTION_ATTRIBUTES}
        result = builder.op("convolution", *call.operands[:2], shape=shape, **attributes)
    else:
        return None
    for addend in call.operands[2:]:  # a bias or a scale is too small to matter
        if addend.shape.bare == shape.bare:
            result = builder.op("add", result, addend)
    others = [builder.full(extra, 0) for extra in call.shape.elements[1:]]
    return builder.op("tuple", result, *others) if call.shape.is_tuple else result


def _uncombined(collective: Instruction) -> Instruction | None:
    """One collective for each array, so that each can overlap, or become a reduce-scatter, by itself."""
    if collective.opcode not in opcodes.HAS_GLOBAL_IDS:
        return None
    builder = Builder(collective.computation, like=collective)
    parts: list[Instruction] = []
    # The CPU sums 16-bit floats in f32, and marks the reducer.
    is_promoted = "_promoted" in (collective.attr("to_apply") or "")
    for operand, shape in zip(collective.operands, collective.shape.leaves(), strict=True):
        dtype = "bf16" if is_promoted and shape.dtype == "f32" else shape.dtype
        sent = _narrow(operand, builder) if dtype != shape.dtype else operand
        part = builder.clone(collective, [sent], shape=shape.with_dtype(dtype))
        if parts and part.attr("channel_id"):
            part.attrs["channel_id"] = str(part.computation.module.new_channel_id())
        parts.append(builder.convert(part, shape.dtype))
    return builder.op("tuple", *parts) if collective.shape.is_tuple else parts[0]


def _in_bf16(instruction: Instruction) -> Instruction | None:
    """The CPU computes a bf16 op in f32, between converts that it then moves and merges."""
    opcode, shape = instruction.opcode, instruction.shape
    if opcode == "while":
        return _with_bf16_state(instruction)
    if opcode == "get-tuple-element":
        source = local_origin(Value(instruction), through=())
        return None if source.path else source.instruction
    if opcode == "convert":
        narrow = _unwidened(instruction.operands[0])
        return narrow if narrow and shape.dtype == "bf16" else None
    if shape.dtype != "f32" or opcode not in _ONLY_MOVES | _COMPUTES:
        return None
    wide = [operand for operand in instruction.operands if operand.shape.dtype == "f32"]
    variables = [operand for operand in wide if not _is_constant(operand)]
    if not variables or not all(map(_unwidened, variables)):
        return None
    builder = Builder(instruction.computation, like=instruction)
    operands = [_narrow(x, builder) if x in wide else x for x in instruction.operands]
    is_rounded = not instruction.is_root and all(u.shape.dtype == "bf16" for u in instruction.users)
    if opcode in _ONLY_MOVES or is_rounded:
        return builder.convert(builder.clone(instruction, operands, shape=shape.with_dtype("bf16")), "f32")
    return builder.clone(instruction, operands) if opcode in opcodes.MATMUL else None


def _with_bf16_state(loop: Instruction) -> Instruction | None:
    """The CPU widens a whole stack of weights before the loop that slices it."""
    state, body = loop.operands[0], loop.callee("body")
    if state.opcode != "tuple" or body.root.opcode != "tuple":
        return None
    narrow = {
        index
        for index, (first, later) in enumerate(zip(state.operands, body.root.operands, strict=True))
        if _unwidened(first)
        and (_unwidened(later) or local_origin(Value(later)) == Value(body.parameters[0], (index,)))
    }
    if not narrow:
        return None

    def retyped(whole: Instruction, convert: Callable[[Instruction, Builder], Instruction]) -> Instruction:
        builder = Builder(whole.computation, like=loop)
        count = len(whole.shape.elements)
        parts = (
            whole.operands if whole.opcode == "tuple" else [builder.element(whole, n) for n in range(count)]
        )
        return builder.op("tuple", *(convert(x, builder) if n in narrow else x for n, x in enumerate(parts)))

    start = retyped(state, _narrow)
    body.root = retyped(body.root, _narrow)
    for callee in loop.callees:
        parameter, users = callee.parameters[0], callee.parameters[0].users
        parameter.shape = start.shape
        widened = retyped(parameter, _widen)
        for user in users:
            user.set_operands(widened if x is parameter else x for x in user.operands)
    return retyped(Builder(loop.computation).clone(loop, [start], shape=start.shape), _widen)


def _unwidened(value: Instruction) -> Instruction | None:
    is_widening = value.opcode == "convert" and value.shape.dtype == "f32"
    return value.operands[0] if is_widening and value.operands[0].shape.dtype == "bf16" else None


def _is_constant(value: Instruction) -> bool:
    return local_origin(Value(value), through={"broadcast"}).instruction.opcode == "constant"


def _narrow(value: Instruction, builder: Builder) -> Instruction:
    if value.opcode == "broadcast":
        return builder.clone(
            value, [_narrow(value.operands[0], builder)], shape=value.shape.with_dtype("bf16")
        )
    return _unwidened(value) or builder.convert(value, "bf16")


def _widen(value: Instruction, builder: Builder) -> Instruction:
    return builder.convert(value, "f32")
