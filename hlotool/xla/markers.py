"""Stand-ins for the custom calls that only tell the TPU compiler something. Imports no JAX."""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction, Module

_PASS_THROUGH = (
    "AssumeGatherIndicesInBound",
    "GatherScatterIndicesBitpacked",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "Sharding",
    "annotate_device_placement",
)
_UNINITIALIZED = ("AllocateBuffer", "PrepareAsyncCallStart")
_TOKENS = ("PrepareAsyncCallDone",)  # SparseCore is ready


def is_marker(call: Instruction) -> bool:
    target = call.string("custom_call_target")
    return target in _PASS_THROUGH + _UNINITIALIZED + _TOKENS or _is_joined_slices(call)


def replace_markers(module: Module) -> None:
    """Each becomes what it computes."""
    for call in module.find("custom-call"):
        b, target = Builder(call.computation), call.string("custom_call_target")
        if target in _PASS_THROUGH:
            call.computation.replace(call, call.operands[0])
        elif target in _UNINITIALIZED:
            call.computation.replace(call, b.full(call.shape, 0))
        elif target in _TOKENS:
            call.computation.replace(call, b.op("after-all", shape=call.shape))
        elif _is_joined_slices(call):
            call.computation.replace(call, b.op("concatenate", *call.operands, dimensions=_grown(call)))


def _is_joined_slices(call: Instruction) -> bool:
    return call.string("custom_call_target") == "ConcatBitcast" and len(_grown(call)) == 1


def _grown(call: Instruction) -> list[int]:
    sizes = zip(call.shape.dims, call.operands[0].shape.dims, strict=False)
    return [d for d, (whole, part) in enumerate(sizes) if whole != part]
