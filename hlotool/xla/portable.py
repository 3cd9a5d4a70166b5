"""Restates a per-device module in the terms that survive the trip back through StableHLO. Imports no JAX.

XLA's clients compile only StableHLO, which has no layouts and no order. The TPU compiler refuses
fusions and asynchronous operations there, and the CPU's aborts on fusions unlike its own.
What each device computes doesn't change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hlotool.hlo import Builder, Instruction, Module, Shape, opcodes
from hlotool.hlo.groups import device_groups, groups_text
from hlotool.hlo.late_binding import with_operands_bound
from hlotool.hlo.names import legal_name
from hlotool.hlo.precision import in_reducer_types
from hlotool.hlo.stages import device_count
from hlotool.xla.bitcasts import spell_out_bitcast
from hlotool.xla.mixed_precision import in_one_precision

_KEEP_THEIR_CONFIG = ("custom-call",)


def portable(module: Module, *, keep_structure: bool = False) -> Module:
    """A copy in which every device is a partition, and whose entry takes and returns flat arrays.

    With `keep_structure`, asynchronous collectives stay. Only the CPU compiler takes those.
    """
    module = with_operands_bound(module).copy()
    drop_control_edges(module)
    devices = _declare_devices(module)
    for instruction in list(module.instructions()):
        _name_devices(instruction)
    _replicas_to_partitions(module)
    _rewrite(module, lambda i: _call(Builder(i.computation), i, i.shape) if i.opcode == "fusion" else None)
    if not keep_structure:
        _rewrite(module, _without_async)
    _rewrite(module, _uncombined)
    _rewrite(module, in_reducer_types)
    _rewrite(module, lambda i: spell_out_bitcast(i) if i.opcode == "bitcast" else None)
    _rewrite(module, in_one_precision)  # after the bitcasts, which read their operands' layouts
    _rewrite(module, lambda i: i.operands[0] if i.opcode == "copy" else None)  # StableHLO has no copy
    for instruction in module.instructions():
        _drop_compiler_notes(instruction)
        if instruction.name != legal_name(instruction.name):
            instruction.name = module.unique_name(instruction.name)
    _flatten_entry(module)
    module.attrs, module.hints = {"num_partitions": str(devices)}, {}
    module.remove_unused_computations()
    return module


def drop_control_edges(module: Module) -> None:
    """Before any edit: handed from a copy or a marker to its operand, an edge can close a cycle."""
    for instruction in list(module.instructions()):
        if instruction.control_predecessors:
            instruction.set_control_predecessors(())


def leaves_of(value: Instruction) -> list[Instruction]:
    """The arrays in a value, through any tuples."""
    if not value.shape.is_tuple:
        return [value]
    if value.opcode == "tuple":
        return [leaf for operand in value.operands for leaf in leaves_of(operand)]
    b = Builder(value.computation)
    return [leaf for index in range(len(value.shape.elements)) for leaf in leaves_of(b.element(value, index))]


def packed(b: Builder, shape: Shape, leaves: Iterator[Instruction]) -> Instruction:
    """The reverse of `leaves_of`."""
    if shape.is_tuple:
        return b.op("tuple", *[packed(b, element, leaves) for element in shape.elements])
    return next(leaves)


def _rewrite(module: Module, rule: Callable[[Instruction], Instruction | None]) -> None:
    for instruction in list(module.instructions()):
        if replacement := rule(instruction):
            instruction.computation.replace(instruction, replacement)


def _uncombined(collective: Instruction) -> Instruction | None:
    """A collective for each operand: one with several doesn't survive the way through StableHLO."""
    if collective.opcode not in opcodes.HAS_GLOBAL_IDS or not collective.shape.is_tuple:
        return None
    b, members = (
        Builder(collective.computation),
        zip(collective.operands, collective.shape.elements, strict=True),
    )
    return b.op("tuple", *[b.clone(collective, [operand], shape=shape) for operand, shape in members])


def _declare_devices(module: Module) -> int:
    """A hand-written module often leaves the count out of its header."""
    devices = device_count(module)
    if module.num_partitions * module.replica_count == 1:
        spmd = any(i.opcode == "partition-id" or i.attr("channel_id") for i in module.instructions())
        module.attrs["num_partitions" if spmd else "replica_count"] = str(devices)
    return devices


def _name_devices(instruction: Instruction) -> None:
    """Lists the devices one by one: jaxlib 0.10 silently misreads groups that are given as a mesh."""
    kind = opcodes.synchronous(instruction.opcode)
    if kind not in opcodes.COLLECTIVE or instruction.opcode not in (kind, f"{kind}-start"):
        return
    name = "source_target_pairs" if kind == "collective-permute" else "replica_groups"
    instruction.attrs[name] = groups_text(device_groups(instruction))
    if "channel_id" not in instruction.attrs:
        instruction.attrs["channel_id"] = str(instruction.computation.module.new_channel_id())
    if kind in opcodes.HAS_GLOBAL_IDS:
        instruction.attrs["use_global_device_ids"] = "true"


def _replicas_to_partitions(module: Module) -> None:
    if module.replica_count == 1:
        return
    for number in module.find(*opcodes.DEVICE_ID):
        b = Builder(number.computation)
        opcode = "divide" if number.opcode == "replica-id" else "remainder"
        device = b.op("partition-id", shape="u32[]")
        number.computation.replace(number, b.op(opcode, device, b.constant(module.num_partitions, "u32")))


def _without_async(instruction: Instruction) -> Instruction | None:
    """A start does all the work and keeps its shape, so its done may be in another turn of a loop."""
    b = Builder(instruction.computation, like=instruction)
    opcode, kind = instruction.opcode, opcodes.synchronous(instruction.opcode)
    if kind == opcode or kind in ("send", "recv", "dynamic"):
        return None
    state = instruction.operands[0] if instruction.operands else instruction
    if opcodes.is_async_update(opcode):
        return state
    result_index = 0 if kind == "copy" else 1
    if opcodes.is_async_done(opcode):
        return state if state.shape.bare == instruction.shape.bare else b.element(state, result_index)
    if kind == "all-reduce" and not _holds_its_operands(instruction):
        return _synchronous(b, instruction, instruction.shape)
    parts = instruction.shape.elements
    result = _synchronous(b, instruction, parts[result_index])
    return b.op("tuple", *[result if n == result_index else _zeros(b, part) for n, part in enumerate(parts)])


def _holds_its_operands(start: Instruction) -> bool:
    return start.shape.is_tuple and start.shape.elements[0].is_tuple


def _synchronous(b: Builder, start: Instruction, shape: Shape) -> Instruction:
    kind = opcodes.synchronous(start.opcode)
    if kind in ("async", "fusion"):
        return _call(b, start, shape)
    plain = b.clone(start, start.operands, shape=shape)
    plain.opcode = kind
    for name in ("async_execution_thread", "cross_program_prefetch_index", "output_to_operand_aliasing"):
        plain.attrs.pop(name, None)
    return plain


def _call(b: Builder, caller: Instruction, shape: Shape) -> Instruction:
    return b.op("call", *caller.operands, shape=shape, to_apply=caller.callee("calls"))


def _zeros(b: Builder, shape: Shape) -> Instruction:
    leaves = (b.op("after-all", shape=x) if x.dtype == "token" else b.full(x, 0) for x in shape.leaves())
    return packed(b, shape, leaves)


def _drop_compiler_notes(instruction: Instruction) -> None:
    instruction.shape = instruction.shape.without_layout() if _is_free(instruction) else instruction.shape
    instruction.computation.attrs.pop("execution_thread", None)
    for name in ("sharding", "parameter_replication", "origin"):
        instruction.attrs.pop(name, None)
    if instruction.opcode not in _KEEP_THEIR_CONFIG:
        instruction.attrs.pop("backend_config", None)


def _is_free(instruction: Instruction) -> bool:
    """A kernel or library routine reads and writes the layouts that it names."""
    return instruction.opcode != "custom-call" or instruction.attr("operand_layout_constraints") is None


def _flatten_entry(module: Module) -> None:
    entry = module.entry
    b = Builder(entry)
    arrays: list[Instruction] = []
    for parameter in entry.parameters:
        if not parameter.shape.is_tuple and parameter.shape.dtype != "token":
            arrays.append(parameter)
            continue
        leaves = [
            b.op("after-all", shape=leaf) if leaf.dtype == "token" else b.parameter(leaf)
            for leaf in parameter.shape.leaves()
        ]
        arrays += [leaf for leaf in leaves if leaf.opcode == "parameter"]
        parameter.replace_uses_with(packed(b, parameter.shape, iter(leaves)))
        entry.remove(parameter)
    for number, array in enumerate(arrays):
        array.payload = str(number)
    entry.root = b.op("tuple", *[leaf for leaf in leaves_of(entry.root) if leaf.shape.dtype != "token"])
