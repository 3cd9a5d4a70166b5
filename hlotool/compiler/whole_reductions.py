"""Turns into all-reduces the reduce-scatters that the TPU compiler does that way.

Every device then gets all of the sum, at twice the traffic, and takes its slice. That happens in two cases:

- Over a whole slice that has three axes, or is a square of more than four devices, unless a SparseCore
  drives it. Evidence: compiles with libtpu 0.0.42 and 0.0.53, for slices of v5e, v5p and v6e.
- Where the program asked for no reduce-scatter, and a large group would leave each device a thin shard.
  Evidence: in compiled steps, groups of 4 and 8 scatter. In groups of 64 to 512, all shards of 1,024 rows
  and more scatter, and of those under 128 only a few small ones. Nothing shows the sizes between.
"""

from __future__ import annotations

from collections import Counter

from hlotool.analysis.effects import main_computations
from hlotool.compiler.sparsecore import is_left_to_tensorcore
from hlotool.hlo import Builder, Instruction, Module, Shape
from hlotool.hlo.groups import device_groups
from hlotool.hlo.sources import op_name
from hlotool.machine.machine import Machine
from hlotool.rewrite.base import PassContext
from hlotool.rewrite.replacing import replace_each

_LARGEST_SMALL_GROUP = 16
_LEAST_ROWS = 128


def cannot_scatter(collective: Instruction, machine: Machine) -> bool:
    """Of an all-reduce, which doesn't say how it would be cut, the shards are taken to be thin."""
    group, along = len(device_groups(collective)[0]), collective.ints("dimensions")
    is_asked_for = op_name(collective).endswith(("reduce_scatter", "psum_scatter"))
    rows = collective.operands[0].shape.dims[along[0]] // group if along else 0
    if group > _LARGEST_SMALL_GROUP and rows < _LEAST_ROWS and not is_asked_for:
        return True
    axes = [length for length in machine.topology if length > 1]
    is_large_square = len(axes) == 2 and axes[0] == axes[1] and machine.slice_devices > 4
    if not (len(axes) == 3 or is_large_square):
        return False
    if machine.offloads("reduce-scatter") and not is_left_to_tensorcore(
        collective, "reduce-scatter", machine
    ):
        return False
    in_one_slice = Counter(device // machine.slice_devices for device in device_groups(collective)[0])
    return max(in_one_slice.values()) == machine.slice_devices


def run(module: Module, context: PassContext) -> list[str]:
    """A module written by hand keeps the collectives it names."""
    if "partitioner" not in module.hints and "_spmd" not in module.entry.name:
        return []
    scatters = {
        op
        for op in module.find("reduce-scatter", "reduce-scatter-start")
        if len(op.operands) == 1 and cannot_scatter(op, context.machine)
        if op.opcode == "reduce-scatter" or [user.opcode for user in op.users] == ["reduce-scatter-done"]
    }
    if not scatters:
        return []

    def rewrite(op: Instruction) -> Instruction | None:
        b = Builder(op.computation, like=op)
        if op.opcode == "reduce-scatter-done" and op.operands[0].opcode == "all-reduce-start":
            return _part(b, b.op("all-reduce-done", *op.operands, shape=op.operands[0].shape), op.shape)
        if op not in scatters:
            return None
        total = b.clone(op, op.operands, shape=op.operands[0].shape)
        total.opcode = op.opcode.replace("reduce-scatter", "all-reduce")
        del total.attrs["dimensions"]
        return _part(b, total, op.shape) if op.opcode == "reduce-scatter" else total

    for computation in main_computations(module):
        replace_each(computation, rewrite)
    return [
        f"Reduce-scatters over a whole slice or into thin shards ({len(scatters)} in all) are timed as "
        "all-reduces, which send twice as much, as the TPU compiler does them."
    ]


def _part(b: Builder, total: Instruction, shape: Shape) -> Instruction:
    """Which part each device keeps makes no difference to the time."""
    offsets = [b.op("partition-id", shape="u32[]")] * shape.rank
    return b.op("dynamic-slice", total, *offsets, shape=shape, dynamic_slice_sizes=shape.dims)
