"""Has a device make only its own shard, where the CPU's partitioner makes the whole and slices it.

Evidence, from the compiled twins: `topk`, for which that partitioner has no rule, is a sort of the
device's own rows (Mixtral), and nothing is gathered for a device to take its own part back (gpt-oss,
DeepSeek-V3). `rng-bit-generator` follows JAX's account of its flag: no twin draws a sharded array.

A lookup in a table that is split by columns reaches each device by an all-to-all. That is XLA's own choice,
unless propagation carries the table's sharding on into a reshape: then it gathers the whole batch. Gemma 4's
measured step leaves no time for that.

What is made whole for no such reason stays, and is marked as work that the TPU's partitioner may avoid.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from hlotool.analysis.per_device import PerDevice
from hlotool.compiler.partitioning import by_cpu_partitioner, by_the_user
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape, opcodes
from hlotool.hlo.groups import Groups, device_groups
from hlotool.hlo.sources import op_name
from hlotool.passes.cleanup.dead_code import remove_dead_instructions
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.copies import EXCERPT

_MARK = 'made_whole="true"'
_WORTH_SAYING = 0.01
_LARGE = 1 << 20
_NOT_THE_PARTITIONERS_WORK = opcodes.CONTROL_FLOW | {"all-reduce", "constant", "opt-barrier", "parameter"}
_REGROUPS = ("all-gather", "reshape")
_MASKS = opcodes.ELEMENTWISE | {"broadcast", "concatenate", "reshape"}
_MOST_MASKING_OPS = 32
_DRAWN_WHOLE = (
    "Each device draws the whole of a sharded random array, as XLA does unless it has "
    "--flag xla_tpu_spmd_rng_bit_generator_unsafe=true."
)
_EXCHANGED = (
    "The CPU's partitioner gathers an embedding lookup for the whole batch. The TPU's is taken to use an "
    "all-to-all: a sharding constraint right after the lookup would make sure."
)


def run(module: Module, context: PassContext) -> list[str]:
    if EXCERPT in module.hints or not by_cpu_partitioner(module):
        return []
    parts = [op for op in module.find("dynamic-slice") if _is_own_part(op)]
    devices, assumed, left = PerDevice(module), [], []
    for part in parts:
        _skip_padding_of_a_draw(part)
    for part in parts:
        source = _through_tuple(part.operands[0])
        if by_the_user(source) or not (part.users or part.is_root):
            continue
        if source.opcode == "rng-bit-generator" and not context.machine.switches.unsafe_rng:
            assumed += [_DRAWN_WHOLE] * (part.operands[0].shape.unpadded_bytes >= _LARGE)
            continue
        if source.opcode in ("rng-bit-generator", "topk") and _shrink(source, part.shape.dims):
            continue
        if source.opcode == "all-gather" and _lies_in_own_shard(part, devices):
            part.set_operand(0, source.operands[0])
        if _exchange_lookup(part):
            assumed.append(_EXCHANGED)
        else:
            left.append(part)
    for computation in {part.computation for part in parts}:
        remove_dead_instructions(computation)
        _mark(computation, left)
    for indexing in module.find("gather", "scatter"):
        if not by_the_user(indexing):
            _mark_whole_batch(indexing)
    return assumed


def _is_own_part(op: Instruction) -> bool:
    """One that the program asks for by name is the user's."""
    if op.opcode != "dynamic-slice" or not any(map(_differs_by_device, op.operands[1:])):
        return False
    return not op_name(op).endswith("dynamic_slice")


def _differs_by_device(offset: Instruction, steps: int = 8) -> bool:
    if offset.opcode == "partition-id":
        return True
    is_index = steps > 0 and offset.shape.element_count == 1 and not offset.shape.is_tuple
    return is_index and any(_differs_by_device(operand, steps - 1) for operand in offset.operands)


def _through_tuple(value: Instruction) -> Instruction:
    return value.operands[0] if value.opcode == "get-tuple-element" else value


def _skip_padding_of_a_draw(part: Instruction) -> None:
    """An array that the devices don't divide is padded before it is sliced."""
    pad = part.operands[0]
    if pad.opcode == "pad" and pad.users == (part,) and not by_the_user(pad):
        drawn = pad.operands[0]
        fits = all(kept <= size for kept, size in zip(part.shape.dims, drawn.shape.dims, strict=True))
        if fits and _through_tuple(drawn).opcode == "rng-bit-generator":
            part.set_operand(0, drawn)
            pad.computation.remove(pad)


def _shrink(source: Instruction, dims: tuple[int, ...]) -> bool:
    """Makes its results with these dimensions, if no more of them is read."""
    is_draw = source.opcode == "rng-bit-generator"
    if source.is_root or any(user.opcode != "get-tuple-element" for user in source.users):
        return False
    state = [user for user in source.users if is_draw and user.integer("index") == 0]
    results = [user for user in source.users if user not in state]
    parts = [part for result in results for part in result.users]
    if any(result.is_root for result in results):
        return False
    if not all(_is_own_part(part) and part.shape.dims == dims for part in parts):
        return False
    operand = source.operands[0]
    if not is_draw:
        while operand.opcode == "all-gather" and operand.ints("dimensions") != (len(dims) - 1,):
            operand = operand.operands[0]
        if operand.shape.dims[:-1] != dims[:-1] or dims[-1] != source.integer("k"):
            return False
    first, second = source.shape.elements
    source.shape = Shape.tuple_of([first if is_draw else first.with_dims(dims), second.with_dims(dims)])
    source.set_operands([operand])
    for result in results:
        result.shape = source.shape.elements[result.integer("index")]
    for part in parts:
        part.replace_uses_with(part.operands[0])
    return True


def _lies_in_own_shard(part: Instruction, devices: PerDevice) -> bool:
    gather = part.operands[0]
    if gather.opcode != "all-gather":
        return False
    (along,) = gather.ints("dimensions")
    shard, starts = gather.operands[0].shape.dims[along], devices.values(part.operands[1 + along])
    return starts is not None and all(
        0 <= starts[device] - place * shard <= shard - part.shape.dims[along]
        for group in device_groups(gather)
        for place, device in enumerate(group)
    )


def _exchange_lookup(part: Instruction) -> bool:
    value, groupings = part.operands[0], []
    while value.opcode in _REGROUPS and not by_the_user(value):
        groupings += [device_groups(value)] if value.opcode == "all-gather" else []
        value = value.operands[0]
    if not groupings or value.shape.element_count != part.shape.element_count or not _is_looked_up(value):
        return False
    groups, b = reduce(_joined, groupings), Builder(part.computation, like=part.operands[0])
    if value.shape.dims[0] % len(groups[0]) or part.computation.module.replica_count > 1:
        return False
    exchanged = b.collective("all-to-all", value, groups, dimension=0, shape=value.shape)
    part.replace_uses_with(b.reshape(exchanged, part.shape.dims))
    return True


def _is_looked_up(value: Instruction, steps: int = 4) -> bool:
    if value.opcode in opcodes.ELEMENTWISE and steps:
        return any(_is_looked_up(operand, steps - 1) for operand in value.operands)
    return value.opcode == "gather"


def _joined(first: Groups, second: Groups) -> Groups:
    """The groups that span the mesh axes of both."""
    peers = {device: group for group in second for device in group}
    return tuple(sorted({tuple(sorted({d for device in group for d in peers[device]})) for group in first}))


def _mark(computation: Computation, parts: list[Instruction]) -> None:
    """All that is large, and is made for these slices alone, back to where it was gathered."""
    least = {part: max(_LARGE, 2 * part.shape.unpadded_bytes) for part in parts}
    for op in reversed(computation.instructions):
        if op.is_root or op.opcode in _NOT_THE_PARTITIONERS_WORK or not op.users:
            continue
        is_gathered = any(user.opcode == "all-gather" for user in op.users)
        if not all(user in least for user in op.users) or (is_gathered and op.opcode not in _REGROUPS):
            continue
        size = least.setdefault(op, min(least[user] for user in op.users))
        if sum(leaf.unpadded_bytes for leaf in op.shape.leaves()) >= size:
            _label(op)


def _mark_whole_batch(indexing: Instruction) -> None:
    """A gather or scatter of every device's indices, each device skipping those outside its shard."""
    position = 1 if indexing.opcode == "gather" else len(indexing.operands) // 2
    behind = [indexing.operands[position]]
    for op in behind:  # which grows
        if op.opcode in _MASKS and len(behind) < _MOST_MASKING_OPS:
            behind += op.operands
    gathers = [op for op in behind if op.opcode == "all-gather" and not by_the_user(op)]
    if gathers and any(map(_differs_by_device, behind)):
        updates = [op for op in indexing.operands[position + 1 :] if op.opcode == "all-gather"]
        sums = [total for masked in indexing.users for total in masked.users if total.opcode == "all-reduce"]
        for op in (indexing, *gathers, *updates, *(sums if indexing.opcode == "gather" else ())):
            _label(op)


def _label(op: Instruction) -> None:
    others = (op.attr("frontend_attributes") or "{}")[1:-1]
    if _MARK not in others:
        op.attrs["frontend_attributes"] = "{" + ",".join(filter(None, [others, _MARK])) + "}"


def with_doubts(estimate: Estimate) -> Estimate:
    """Names what is still made whole, and widens the range by its time."""
    marked = [op for op in estimate.ops if op.step_seconds and _is_marked(op.instruction)]
    seconds = sum(op.step_seconds for op in marked)
    if seconds <= _WORTH_SAYING * estimate.step_seconds:
        return estimate
    worst = max(marked, key=lambda op: op.step_seconds).instruction
    sentence = (
        f"For {seconds / estimate.step_seconds:.0%} of the step, each device works on whole arrays and keeps "
        f"only a part, such as {worst.name} ({op_name(worst)}). The TPU's partitioner may avoid that. "
        "A sharding constraint or shard_map there would make sure."
    )
    doubtful = min(estimate.doubtful_seconds + seconds, estimate.step_seconds)
    return replace(estimate, doubtful_seconds=doubtful, assumptions=(*estimate.assumptions, sentence))


def _is_marked(instruction: Instruction) -> bool:
    inside = (member for callee in instruction.callees for member in callee)
    return instruction.mentions(_MARK) or (instruction.opcode == "fusion" and any(map(_is_marked, inside)))
