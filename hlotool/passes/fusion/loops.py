"""The first step of a plan: the fusions that can't lose, which need no asking of the cost model.

Going from the results back, an instruction joins the one group that reads it, and a free one joins them all.
"""

from __future__ import annotations

from collections.abc import Callable

from hlotool.hlo import Computation, Instruction
from hlotool.passes.fusion import rules
from hlotool.passes.fusion.groups import MOST_INPUTS, FusionPlan, Group
from hlotool.passes.fusion.rules import Read, Weight

Fits = Callable[[list[Instruction]], bool]


def plan_loops(computation: Computation, most_members: int, fits: Fits | None = None) -> FusionPlan:
    """`fits` says whether these members fit in VMEM. It is slow, so it is given only once some haven't."""
    plan = FusionPlan(computation)
    for instruction in reversed(computation.instructions):
        readers = plan.readers[instruction]
        weight = _weight(instruction, plan)
        if weight == Weight.FREE or (weight is not None and len(readers) == 1 and not instruction.is_root):
            for group in list(readers):
                if not _accepts(group, instruction, weight, most_members):
                    continue
                if fits is None or fits([instruction, *reversed(group.members)]):
                    del readers[group]
                    group.members.append(instruction)
                    group.weight = max(group.weight or weight, weight)
                    _read_operands(plan, group, instruction, group.reads.pop(instruction))
        if readers or instruction.is_root or weight is None:
            _start_group(plan, instruction, weight)
    for group in plan.groups:
        group.members.reverse()
    plan.groups = dict.fromkeys(reversed(plan.groups))
    return plan


def _weight(instruction: Instruction, plan: FusionPlan) -> Weight | None:
    if instruction in plan.pinned or not (instruction.users or instruction.is_root):
        return None
    # The compiler's own copies keep apart values that would otherwise share a buffer.
    if instruction.opcode == "copy" and plan.computation.module.is_scheduled:
        return None
    return rules.weight(instruction)


def _accepts(group: Group, instruction: Instruction, weight: Weight, most_members: int) -> bool:
    if group.weight is None or weight == Weight.ANCHOR or (group.matmul and weight != Weight.FREE):
        return False
    if len(group.members) >= most_members or len(group.reads) + len(instruction.operands) > MOST_INPUTS:
        return False
    how = group.reads[instruction]
    if how == Read.IN_PLACE or weight > rules.HEAVIEST_PRODUCER[how]:
        return False
    return not any(rules.disturbs(instruction, update) for update in group.updates)


def _start_group(plan: FusionPlan, instruction: Instruction, weight: Weight | None) -> None:
    group = Group([instruction], [instruction], weight, (plan.place[instruction],))
    if weight is None:
        group.reads = dict.fromkeys(instruction.operands + instruction.control_predecessors, Read.ALIGNED)
    else:
        group.size = rules.loop_size(instruction)
        group.matmul = instruction if instruction.opcode in rules.MATMULS else None
        group.updates = (instruction,) if instruction.opcode == "dynamic-update-slice" else ()
        _read_operands(plan, group, instruction, Read.ALIGNED)
    plan.add(group)


def _read_operands(plan: FusionPlan, group: Group, member: Instruction, through: Read) -> None:
    for position, operand in enumerate(member.operands):
        group.reads[operand] = max(rules.read(member, position), through, group.reads.get(operand, through))
        plan.readers[operand][group] = None
