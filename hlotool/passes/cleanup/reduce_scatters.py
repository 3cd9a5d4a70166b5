"""Turns an all-reduce, of which each device keeps its own part, into a reduce-scatter.

    sum  = f32[64,16] all-reduce(x)                  mine = f32[16,16] reduce-scatter(x)
    mine = f32[16,16] dynamic-slice(sum, offset, 0)

The offsets are worked out for every device, and must give each member of a group a different part.
Left alone: offsets that depend on data or on an elided table, and a sum that is also used whole.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from hlotool.analysis.per_device import PerDevice, reads_elided_table
from hlotool.hlo import Builder, Instruction, Module, Shape, opcodes
from hlotool.hlo.groups import Groups
from hlotool.rewrite import (
    computations_free_to_change,
    device_groups,
    ordered_by_hand,
    remove_dead_instructions,
    replace_each,
)
from hlotool.rewrite.base import Pass, PassContext

_REARRANGES = opcodes.REARRANGES - {"bitcast"}  # done before the sum instead
_MOST_STEPS = 8  # between the all-reduce and its slice

FindParts = Callable[[Instruction, Instruction], tuple[int, Groups]]
"""From a sum and its slice to the dimension that is cut, and each group in the order of its parts."""


@dataclass(frozen=True)
class ReduceScatters(Pass):
    """Turn an all-reduce and the slice after it into a reduce-scatter."""

    name: ClassVar[str] = "reduce-scatter"

    def run(self, module: Module, context: PassContext) -> None:
        form_reduce_scatters(module, context)


class Refusal(Exception):
    """Why an all-reduce stays, in words for the user."""


def form_reduce_scatters(
    module: Module, context: PassContext | None = None, find_parts: FindParts | None = None
) -> None:
    if not module.find("all-reduce"):
        return
    find_parts = find_parts or partial(_parts_by_offset, PerDevice(module))
    pinned: set[Instruction] = set()

    def rewrite(part: Instruction) -> Instruction | None:
        chain = _chain_to(part) if part.opcode == "dynamic-slice" else None
        if not chain:
            return None
        try:
            _check_chain(chain, part, pinned)
            dimension, groups = find_parts(chain[0], part)
        except Refusal as refusal:
            if context:
                context.declined(chain[0], str(refusal))
            return None
        if context:
            context.changed(chain[0], f"became a reduce-scatter along dimension {dimension}")
        return _build(chain, part, dimension, groups)

    for computation in computations_free_to_change(module):
        pinned = ordered_by_hand(computation)
        if replace_each(computation, rewrite):
            remove_dead_instructions(computation)


def _chain_to(part: Instruction) -> list[Instruction] | None:
    """The all-reduce and the steps from it to the slice."""
    chain = [part.operands[0]]
    while chain[-1].opcode in (*_REARRANGES, "convert") and len(chain) <= _MOST_STEPS:
        chain.append(chain[-1].operands[0])
    return chain[::-1] if chain[-1].opcode == "all-reduce" else None


def _check_chain(chain: list[Instruction], part: Instruction, pinned: set[Instruction]) -> None:
    if any(len(step.users) > 1 or step.is_root for step in chain):
        raise Refusal("the whole sum is used too")
    if not pinned.isdisjoint(chain) or chain[0].flag("constrain_layout"):
        raise Refusal("its place or its layout is fixed")
    if any(step.shape.dynamic for step in chain):
        raise Refusal("its shape is dynamic")
    sizes = set(map(len, device_groups(chain[0])))
    if len(sizes) > 1 or sizes == {1} or len(part.operands) != 1 + part.shape.rank:
        raise Refusal("its groups aren't all of one size above 1")


def _parts_by_offset(devices: PerDevice, total: Instruction, part: Instruction) -> tuple[int, Groups]:
    whole, offsets, groups = part.operands[0].shape.dims, part.operands[1:], device_groups(total)
    size = len(groups[0])
    cut = [d for d, kept in enumerate(part.shape.dims) if kept != whole[d]]
    starts = {d: devices.values(offsets[d]) for d in cut}
    unknown = [d for d in cut if starts[d] is None]
    if unknown and not all(reads_elided_table(offsets[d]) for d in unknown):
        raise Refusal("the slice's offset can't be worked out from device ids and constants")
    if unknown:
        raise Refusal("the slice's offsets are in an elided constant; dump with --xla_dump_large_constants")

    def start(d: int, device: int) -> int:
        return min(max((starts[d] or ())[device], 0), whole[d] - part.shape.dims[d])

    if max(map(max, groups)) >= min((len(starts[d] or ()) for d in cut), default=1 << 30):
        raise Refusal("its groups name devices that the module doesn't have")
    varying = [d for d in cut if any(len({start(d, device) for device in group}) > 1 for group in groups)]
    if len(varying) != 1:
        raise Refusal("the devices of a group don't split the sum along one dimension")
    (along,) = varying
    ordered = tuple(tuple(sorted(group, key=lambda device: start(along, device))) for group in groups)
    parts = list(range(0, whole[along], part.shape.dims[along] or 1))
    is_even = part.shape.dims[along] * size == whole[along]
    if not is_even or any([start(along, device) for device in group] != parts for group in ordered):
        raise Refusal(f"the {size} devices of a group don't each keep a different 1/{size} of the sum")
    counts_devices = total.flag("use_global_device_ids") or total.computation.module.num_partitions == 1
    if ordered != groups and not counts_devices:
        raise Refusal("the parts are in an order that its kind of replica groups can't express")
    return along, ordered


def _build(chain: list[Instruction], part: Instruction, dimension: int, groups: Groups) -> Instruction:
    total, builder = chain[0], Builder(part.computation, like=part)
    value = total.operands[0]
    for step in chain[1:]:
        if step.opcode in _REARRANGES:
            value = builder.clone(step, [value], shape=step.shape.with_dtype(value.shape.dtype))
    # Along the other dimensions a group's devices all keep the same piece, so only that is summed.
    sizes = part.shape.with_dim(dimension, value.shape.dims[dimension]).dims
    if sizes != value.shape.dims:
        value = builder.op("dynamic-slice", value, *part.operands[1:], dynamic_slice_sizes=sizes)
    result = builder.clone(total, [value], shape=Shape(total.shape.dtype, part.shape.dims, part.shape.layout))
    result.opcode, result.name = "reduce-scatter", total.computation.module.unique_name("reduce-scatter")
    result.set_attrs(dimensions=[dimension])
    if groups != device_groups(total):
        result.set_attrs(replica_groups=groups)
    for step in chain[1:]:
        result = builder.convert(result, step.shape.dtype)
    return result
