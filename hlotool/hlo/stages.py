"""How far through the compiler a module is, and how many devices it is for."""

from __future__ import annotations

import math
import re
from typing import Literal

from hlotool.hlo import opcodes
from hlotool.hlo.errors import HloError
from hlotool.hlo.groups import replica_groups, send_pairs, source_target_pairs
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.limits import MAX_DEVICES
from hlotool.hlo.module import Module

Stage = Literal["lowered", "partitioned", "compiled"]

_TILE_ASSIGNMENT = re.compile(r"devices=\[([\d,]{1,200})\]")
_MESH = re.compile(r"(?:sdy\.)?mesh<?\[([^\]]*)\]")
_MESH_AXIS_SIZE = re.compile(r"=\s*(\d{1,9})")
_GPU_MARKS = ("__cublas", "__cudnn", "__triton", "operation_queue_id")
_XLA_FUSION_NAME = re.compile(r"wrapped_|[\w-]+_fusion\b")
_PARTITIONER_CALLS = ("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "xla.sdy.")


def stage(module: Module) -> Stage:
    # hlotool's own schedule leaves that hint.
    if module.is_scheduled and "scheduler" not in module.hints and not other_backend(module):
        return "compiled"
    if needs_partitioning(module):
        return "lowered"
    if is_predicted(module):
        return "partitioned"
    # Fusions alone don't tell: ours leave a module partitioned. XLA's come with tiled layouts.
    if any(leaf.layout and leaf.layout.tiles for f in module.find("fusion") for leaf in f.shape.leaves()):
        return "compiled"
    return "partitioned" if device_count(module) > 1 or "partitioner" in module.hints else "lowered"


def is_predicted(module: Module) -> bool:
    """Whether it is what hlotool expects of the TPU compiler: fit to be timed, but never to be run."""
    return module.hints.get("scheduler") == "predicted"


def other_backend(module: Module) -> Literal["CPU", "GPU"] | None:
    """What it was compiled for, if not a TPU, whose compiler gives every array a tiled layout."""
    signature = module.attrs.get("entry_computation_layout", "")
    if not module.is_scheduled or "scheduler" in module.hints or "T(" in signature:
        return None
    calls = module.find("fusion", "custom-call")
    if any(leaf.layout and leaf.layout.tiles for call in calls for leaf in call.shape.leaves()):
        return None
    if any(call.mentions(mark) for call in calls for mark in _GPU_MARKS):
        return "GPU"
    # A module that was written or scheduled by hand has no tiles either, so it takes a sign of XLA's.
    names = [call.name for call in calls if signature and _XLA_FUSION_NAME.match(call.name)]
    if any(name.startswith(("loop_", "input_")) for name in names):
        return "GPU"
    is_jax_without_fusions = "allow_spmd_sharding_propagation_to_output" in module.attrs and not (
        module.hints or module.find("fusion") or module.entry.find(*opcodes.ELEMENTWISE - {"copy"})
    )
    has_cpu_config = any(call.mentions("outer_dimension_partitions") for call in calls)
    return "CPU" if names or has_cpu_config or is_jax_without_fusions else None


def needs_partitioning(module: Module) -> bool:
    """Whether its shapes are still global, so that timing it would put all devices' work on one."""
    if module.is_scheduled or "partitioner" in module.hints:
        return False
    return _looks_global(module) and sharded_device_count(module) > 1


def _looks_global(module: Module) -> bool:
    for call in module.find("custom-call"):
        if call.string("custom_call_target").startswith(_PARTITIONER_CALLS):
            return True
    # The partitioner renames the entry, and leaves sharding notes on its parameters only.
    if "_spmd" in module.entry.name:
        return False
    if "num_partitions" not in module.attrs or "xla.sdy.meshes" in module.attrs.get(
        "frontend_attributes", ""
    ):
        return True
    return not any(
        i.opcode == "partition-id" or opcodes.synchronous(i.opcode) in opcodes.COLLECTIVE
        for i in module.instructions()
    )


def sharded_device_count(module: Module) -> int:
    """The devices that its sharding annotations and meshes speak of."""
    texts = {module.attrs.get("frontend_attributes", "")}
    for instruction in module.instructions():
        if instruction.mentions("devices=[") or instruction.mentions("mesh"):
            texts.update(instruction.attr(name) or "" for name in ("sharding", "frontend_attributes"))
    text = " ".join(texts)
    counts = [math.prod(int(n or 1) for n in sizes.split(",")) for sizes in _TILE_ASSIGNMENT.findall(text)]
    counts += [math.prod(map(int, _MESH_AXIS_SIZE.findall(axes))) for axes in _MESH.findall(text)]
    return min(max([1, *counts]), MAX_DEVICES)


def device_count(module: Module) -> int:
    """The devices of one slice: what the header says, or failing that what the module implies."""
    declared = module.num_partitions * module.replica_count
    if declared > MAX_DEVICES:
        raise HloError(
            f"the module has more than {MAX_DEVICES:,} devices",
            hint="Correct the HloModule line.",
            source=module.source,
        )
    if declared > 1:
        return declared
    tables, implied = {}, 1
    for instruction in module.instructions():
        if opcodes.synchronous(instruction.opcode) in opcodes.COLLECTIVE:
            groups = replica_groups(instruction) or source_target_pairs(instruction)
            tables[id(groups)] = groups
            implied = max(implied, 1 if groups else _group_size(instruction))
        elif instruction.opcode == "send":
            groups = send_pairs(instruction)
            tables[id(groups)] = groups
    named = (device + 1 for groups in tables.values() for group in groups for device in group)
    return max([*named, implied, 1 if module.is_scheduled else sharded_device_count(module)])


def _group_size(collective: Instruction) -> int:
    """As far as its shapes show it."""
    given = sum(operand.shape.element_count for operand in collective.operands)
    made = collective.shape.element_count
    ratios = {
        "all-gather": made // max(given, 1),
        "all-gather-start": made // max(given, 1) - 1,  # its result also holds its operands
        "reduce-scatter": given // max(made, 1),
    }
    return min(ratios.get(collective.opcode, 1), MAX_DEVICES)
