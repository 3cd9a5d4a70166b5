"""When a ring computes what the collective and the matmul did."""

from __future__ import annotations

from hlotool.hlo import Instruction
from hlotool.hlo.attributes import reducer_opcode
from hlotool.hlo.groups import means_all_devices
from hlotool.passes.decompose.sites import Refusal
from hlotool.rewrite import device_groups


def check_collective(collective: Instruction) -> None:
    groups, module = device_groups(collective), collective.computation.module
    if len({len(group) for group in groups}) > 1:
        raise Refusal("its groups differ in size")
    if means_all_devices(collective):
        raise Refusal("it is among all devices, and the header gives no num_partitions or replica_count")
    if len(groups[0]) == 1:
        raise Refusal("each of its groups is one device")
    if module.num_partitions > 1 and module.replica_count > 1:
        raise Refusal("the module has both replicas and partitions, and a permute can address only one kind")
    devices = sorted(device for group in groups for device in group)
    if devices != list(range(max(len(devices), module.num_partitions, module.replica_count))):
        raise Refusal("its groups leave some devices out")
    if collective.flag("constrain_layout"):
        raise Refusal("its layout is fixed, to match another program's")
    if collective.opcode != "all-gather" and reducer_opcode(collective) != "add":
        raise Refusal("it reduces by something other than a sum")
    if obstacle := obstacle_to_splitting(collective):
        raise Refusal(f"it {obstacle}")


def obstacle_to_splitting(instruction: Instruction) -> str | None:
    """What keeps an instruction from being replaced by pieces, as the predicate of a sentence."""
    if instruction.control_predecessors or instruction.computation.control_successors(instruction):
        return "is ordered by a control edge"
    if instruction.mentions("_scheduling_group_id"):
        return "is in a scheduling group, which XLA won't have broken up"
    shapes = [value.shape for value in (instruction, *instruction.operands)]
    if any(shape.dynamic for shape in shapes):
        return "has a dynamic shape"
    if any(0 in shape.dims for shape in shapes):
        return "has an empty array"
    if instruction.opcode == "dot" and len(instruction.operands) != 2:
        return "is sparse"
    if instruction.opcode == "dot" and instruction.shape.dtype == "pred":
        return "has a boolean result"
    return None
