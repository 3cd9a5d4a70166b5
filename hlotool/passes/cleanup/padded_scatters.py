"""Undoes the TPU compiler's padding of a reduce-scatter, which hides it from the matmul before it.

The compiler pads the scattered dimension to suit its tiles. Each device is then left with rows that
belong to its neighbour, and a permute and a slice put that right:

    part = bf16[4128,8] reduce-scatter(pad(x))             mine = bf16[4096,8] reduce-scatter(x)
    edge = bf16[96,8] collective-permute(slice(part))
    mine = bf16[4096,8] dynamic-slice(concatenate(edge, part), offset, 0)

The rows are followed for every device, and must be just those that the plain form gives it.
"""

from __future__ import annotations

from hlotool.analysis.per_device import PerDevice
from hlotool.hlo import Builder, Instruction, Module
from hlotool.hlo.attributes import padding, slice_bounds
from hlotool.rewrite import computations_free_to_change, device_groups, remove_dead_instructions, replace_each
from hlotool.rewrite.base import PassContext

_MOVES_ROWS = ("collective-permute", "concatenate", "dynamic-slice", "slice")


def unpad_reduce_scatters(module: Module, context: PassContext | None = None) -> None:
    if not any(scatter.operands[0].opcode == "pad" for scatter in module.find("reduce-scatter")):
        return
    devices = PerDevice(module)

    def rewrite(last: Instruction) -> Instruction | None:
        scatter = _padded_source(last) if last.opcode == "dynamic-slice" else None
        if scatter is None or not _Rows(scatter, devices).are_unpadded_shards(last):
            return None
        if context:
            context.changed(scatter, "lost its padding, and the permute that made up for it")
        return Builder(last.computation).clone(scatter, scatter.operands[0].operands[:1], shape=last.shape)

    for computation in computations_free_to_change(module):
        if replace_each(computation, rewrite):
            remove_dead_instructions(computation)


def _padded_source(value: Instruction) -> Instruction | None:
    while value.opcode in _MOVES_ROWS:
        value = value.operands[0]
    is_padded = value.opcode == "reduce-scatter" and value.operands[0].opcode == "pad"
    return value if is_padded and not value.shape.is_tuple and not value.control_predecessors else None


class _Rows:
    def __init__(self, scatter: Instruction, devices: PerDevice) -> None:
        self._scatter, self._devices, self._along = scatter, devices, scatter.ints("dimensions")[0]
        self._groups = device_groups(scatter)
        self._places = {d: (g, i) for g, group in enumerate(self._groups) for i, d in enumerate(group)}

    def are_unpadded_shards(self, value: Instruction) -> bool:
        pad, size = self._scatter.operands[0], value.shape.dims[self._along]
        whole = value.shape.with_dim(self._along, size * len(self._groups[0]))
        if pad.operands[0].shape.dims != whole.dims or any(low or inner for low, _, inner in padding(pad)):
            return False
        return all(
            self._holds(value, device, range(size), (group, index * size))
            for device, (group, index) in self._places.items()
        )

    def _holds(self, value: Instruction, device: int, rows: range, wanted: tuple[int, int]) -> bool:
        """Whether, on the device, these rows are those of a `wanted` group's sum from a `wanted` row on."""
        along, whole, (group, first) = self._along, self._scatter.shape, wanted
        if (
            value.shape.rank != whole.rank
            or value.shape.with_dim(along, whole.dims[along]).dims != whole.dims
        ):
            return False
        if value is self._scatter and device in self._places:
            own_group, index = self._places[device]
            return (own_group, index * whole.dims[along] + rows.start) == wanted
        if value.opcode == "concatenate":
            at = 0
            for part in value.operands:
                inside = range(max(rows.start - at, 0), min(rows.stop - at, part.shape.dims[along]))
                if inside and not self._holds(part, device, inside, (group, first + max(at - rows.start, 0))):
                    return False
                at += part.shape.dims[along]
            return True
        if value.opcode == "collective-permute" and len(value.operands) == 1:
            senders = (source for source, target in device_groups(value) if target == device)
            return any(self._holds(value.operands[0], sender, rows, wanted) for sender in senders)
        start = self._start(value, device)
        return start is not None and self._holds(
            value.operands[0], device, range(start + rows.start, start + rows.stop), wanted
        )

    def _start(self, part: Instruction, device: int) -> int | None:
        along = self._along
        if part.opcode == "slice" and slice_bounds(part)[along][2] == 1:
            return slice_bounds(part)[along][0]
        offsets = self._devices.values(part.operands[1 + along]) if part.opcode == "dynamic-slice" else None
        if not offsets or device >= len(offsets):
            return None
        return min(max(offsets[device], 0), part.operands[0].shape.dims[along] - part.shape.dims[along])
