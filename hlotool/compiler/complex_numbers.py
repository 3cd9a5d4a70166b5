"""Splits complex arguments into their real parts, and joins complex results, since a TPU has no such type.

Evidence: XLA's `X64SplitLow`, `X64SplitHigh` and `X64Combine` calls, which take over half of a measured FFT
(vllm-project/tpu-inference).
"""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Module, Shape
from hlotool.rewrite.base import PassContext

_PARTS = {"c64": "f32", "c128": "f64"}


def run(module: Module, context: PassContext) -> list[str]:
    entry = module.entry
    results = entry.root.operands if entry.root.opcode == "tuple" else [entry.root]
    for result in dict.fromkeys(results):
        if _is_complex(result) and result.opcode != "parameter" and not _is_joined(result):
            builder = Builder(entry, like=result)
            parts = [builder.op(part, result, shape=_part(result)) for part in ("real", "imag")]
            joined = _call(builder, "X64Combine", result.shape, *parts)
            if result.is_root:
                entry.root = joined
            else:
                entry.root.set_operands([joined if each is result else each for each in entry.root.operands])
    for argument in filter(_is_complex, entry.parameters):
        if users := [user for user in argument.users if user.opcode not in ("tuple", "custom-call")]:
            builder = Builder(entry, like=users[0])
            parts = [_call(builder, f"X64Split{half}", _part(argument), argument) for half in ("Low", "High")]
            whole = builder.op("complex", *parts, shape=argument.shape)
            for user in users:
                user.set_operands([whole if each is argument else each for each in user.operands])
    return []


def _is_complex(value: Instruction) -> bool:
    return value.shape.dtype in _PARTS and value.shape.element_count > 1


def _is_joined(value: Instruction) -> bool:
    return value.opcode == "custom-call" and value.string("custom_call_target") == "X64Combine"


def _part(value: Instruction) -> Shape:
    return value.shape.with_dtype(_PARTS[value.shape.dtype])


def _call(builder: Builder, target: str, shape: Shape, *operands: Instruction) -> Instruction:
    return builder.op("custom-call", *operands, shape=shape, custom_call_target=f'"{target}"')
