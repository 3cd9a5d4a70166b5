"""Checks that a module is one that XLA could run: operands, order, shapes, calls and channels."""

from __future__ import annotations

from hlotool.hlo import opcodes
from hlotool.hlo.computation import Computation
from hlotool.hlo.groups import Groups, device_groups, replica_groups, send_pairs, source_target_pairs
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.module import Module
from hlotool.hlo.shape_rules import check_shape

_COMMUNICATES = opcodes.COLLECTIVE | opcodes.POINT_TO_POINT


def verify(module: Module) -> None:
    """Raises `HloError` at the first fault."""
    module.callees_first()  # refuses missing, recursive and too deeply nested callees
    collectives = _CollectiveChecks(module)
    for computation in module.computations:
        _check_parameters(computation)
        earlier: set[Instruction] = set()
        for instruction in computation.instructions:
            if not earlier.issuperset(instruction.operands + instruction.control_predecessors):
                _refuse_order(instruction, earlier)
            earlier.add(instruction)
            opcode = instruction.opcode
            if opcode == "parameter" or opcode == "constant":
                continue
            check_shape(instruction)
            if opcode not in opcodes.ROWS or opcode in _COMMUNICATES:
                _check_async(instruction)
                collectives.check(instruction)


def _refuse_order(instruction: Instruction, earlier: set[Instruction]) -> None:
    late = next(o for o in instruction.operands + instruction.control_predecessors if o not in earlier)
    raise instruction.error(
        f"it is scheduled before {late.name}, which it needs", hint=f"Move it after {late.name}."
    )


def _check_parameters(computation: Computation) -> None:
    for number, parameter in enumerate(computation.parameters):
        if parameter.parameter_number != number:
            raise parameter.error(
                f"it is parameter {parameter.payload} of {computation.name}, where {number} should be next",
                hint="Number a computation's parameters from 0, each once.",
            )


def _check_async(instruction: Instruction) -> None:
    opcode = instruction.opcode
    if opcodes.is_async_start(opcode) and not instruction.users and not instruction.is_root:
        raise instruction.error(f"this {opcode} is never finished", hint="Give it its -done instruction.")
    if not instruction.operands and (opcodes.is_async_done(opcode) or opcodes.is_async_update(opcode)):
        raise instruction.error(f"{opcode} needs its start as an operand")
    if not instruction.operands and opcode == "copy-start":
        raise instruction.error("copy-start needs an operand")
    if opcodes.is_async_done(opcode):
        start = instruction.operands[0].opcode
        stems = {opcodes.synchronous(start), opcodes.synchronous(opcode)}
        is_start = opcodes.is_async_start(start) or opcodes.is_async_update(start)
        # Pipelined loops carry a transfer in flight through their state.
        is_carried = start in ("get-tuple-element", "parameter", "while", "tuple", "opt-barrier")
        if not is_carried and not (is_start and (len(stems) == 1 or "async" in stems)):
            raise instruction.error(f"{opcode} must finish its own start, not a {start}")


class _CollectiveChecks:
    def __init__(self, module: Module) -> None:
        counted = "num_partitions" in module.attrs or "replica_count" in module.attrs
        self._devices = module.num_partitions * module.replica_count if counted else None
        # With both, what the written numbers count depends on the collective.
        self._has_both_counts = module.num_partitions > 1 and module.replica_count > 1
        # By identity: equal texts decode to one object, and hashing it would cost a step per device.
        self._checked: dict[tuple[int, bool], Groups] = {}
        self._channels: dict[int, Instruction] = {}

    def check(self, instruction: Instruction) -> None:
        kind = opcodes.synchronous(instruction.opcode)
        if kind not in _COMMUNICATES:
            return
        if opcodes.is_async_done(instruction.opcode) or opcodes.is_async_update(instruction.opcode):
            return
        self._check_channel(instruction, kind)
        if kind == "collective-permute" and instruction.attr("slice_sizes"):
            return  # the in-place form may send several slices between the same devices
        if kind == "collective-permute":
            self._check_devices(instruction, source_target_pairs(instruction), are_pairs=True)
        elif kind in opcodes.COLLECTIVE:
            self._check_devices(instruction, replica_groups(instruction), are_pairs=False)
        else:
            self._check_devices(instruction, send_pairs(instruction), are_pairs=True)
        if self._has_both_counts and kind in opcodes.COLLECTIVE:
            self._check_devices(
                instruction, device_groups(instruction), are_pairs=kind == "collective-permute"
            )

    def _check_channel(self, instruction: Instruction, kind: str) -> None:
        if instruction.attr("channel_id") is None:
            if instruction.flag("use_global_device_ids"):
                raise instruction.error("use_global_device_ids needs a channel_id")
            return
        channel = instruction.integer("channel_id")
        if channel < 0:
            raise instruction.error(f"channel_id={channel} is negative")
        # Collectives may share a channel, and JAX's do. A send and its recv must have theirs alone.
        other = self._channels.setdefault(channel, instruction)
        on_host = instruction.flag("is_host_transfer") or other.flag("is_host_transfer")
        if (kind in opcodes.POINT_TO_POINT) != (other.opcode in opcodes.POINT_TO_POINT) and not on_host:
            raise instruction.error(
                f"it shares channel {channel} with the {other.opcode} {other.name}",
                hint="Give it a channel_id of its own.",
            )

    def _check_devices(self, instruction: Instruction, groups: Groups, *, are_pairs: bool) -> None:
        if not groups or (id(groups), are_pairs) in self._checked:
            return
        columns = [*zip(*groups, strict=True)] if are_pairs else [[d for group in groups for d in group]]
        for devices in columns:
            if len(set(devices)) < len(devices):
                role = "twice as a source or as a target" if are_pairs else "in two places in its groups"
                raise instruction.error(f"it has a device {role}")
            if self._devices is not None and max(devices) >= self._devices:
                raise instruction.error(
                    f"it names device {max(devices)}, but the module has {self._devices} devices"
                )
        if not all(groups):
            raise instruction.error("one of its groups is empty")
        self._checked[id(groups), are_pairs] = groups
