"""Turns a finished plan into `fusion` instructions."""

from __future__ import annotations

from hlotool.hlo import Builder, Instruction
from hlotool.passes.fusion.groups import FusionPlan, Group


def emit(plan: FusionPlan) -> dict[Group, Instruction]:
    computation = plan.computation
    groups = sorted(plan.groups, key=lambda group: group.rank)
    fused = dict.fromkeys(group for group in groups if group.is_fusion)
    if not fused:
        return {}
    outputs = {group: plan.outputs(group) for group in fused}
    staying = {member for group in groups if group not in fused for member in group.members}
    named = set(staying)
    values: dict[Instruction, Instruction] = {}
    fusions: dict[Group, Instruction] = {}
    order: dict[Instruction, None] = {}
    for group in groups:
        if group in fused:
            fusion = fusions[group] = _fusion(group, outputs[group], values, named)
            builder = Builder(computation, like=fusion)
            several = len(outputs[group]) > 1
            results = (
                [builder.element(fusion, n) for n in range(len(outputs[group]))] if several else [fusion]
            )
            values.update(zip(outputs[group], results, strict=True))
            order.update(dict.fromkeys([fusion, *results]))
            continue
        for member in group.members:
            if not values.keys().isdisjoint(member.operands):
                member.set_operands([values.get(operand, operand) for operand in member.operands])
            order[member] = None
    computation.root = values.get(computation.root, computation.root)
    for instruction in reversed(plan.place):
        if instruction not in staying:
            computation.remove(instruction)
    computation.reorder(order)
    return fusions


def _fusion(
    group: Group,
    outputs: tuple[Instruction, ...],
    values: dict[Instruction, Instruction],
    named: set[Instruction],
) -> Instruction:
    main = group.main
    body = main.computation.module.add_computation(f"fused.{main.name}")
    body.attrs = dict(main.computation.attrs)
    inside, members = Builder(body), _needed(group, outputs)
    copies: dict[Instruction, Instruction] = {}
    inputs: list[Instruction] = []
    for member in members:
        for operand in member.operands:
            if operand not in copies:
                copies[operand] = inside.parameter(operand.shape, number=len(inputs))
                inputs.append(values.get(operand, operand))
        copy = copies[member] = inside.clone(member, [copies[operand] for operand in member.operands])
        copy.line, copy.column = member.line, member.column
        if member not in named:  # the first copy takes over the name, since the original is about to go
            named.add(member)
            copy.name = member.name
    results = [copies[output] for output in outputs]
    body.root = results[0] if len(results) == 1 else inside.op("tuple", *results)
    kind = "kOutput" if group.matmul else "kLoop"  # as on a TPU; XLA on CPU refuses a GPU's kInput
    builder = Builder(main.computation, like=main)
    fusion = builder.op("fusion", *inputs, name=f"fusion.{main.name}", kind=kind, calls=body)
    fusion.line, fusion.column = main.line, main.column
    return fusion


def _needed(group: Group, outputs: tuple[Instruction, ...]) -> list[Instruction]:
    needed = set(outputs)
    for member in reversed(group.members):
        if member in needed:
            needed.update(member.operands)
    return [member for member in group.members if member in needed]
