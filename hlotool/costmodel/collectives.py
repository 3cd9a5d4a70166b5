"""Recognises a collective in each of the forms that dumps give it, so that it is counted once."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from hlotool.costmodel import layouts
from hlotool.costmodel.cost import FREE, OpCost, Transfer
from hlotool.costmodel.network import Network
from hlotool.costmodel.region import Node, Region
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.groups import device_groups, means_all_devices, send_pairs

_FRONTEND_FIELD = re.compile(r'(\w+)="([^"]*)"')
_BETWEEN_SLICES = {
    "ALL_GATHER": "all-gather",
    "ALL_REDUCE": "all-reduce",
    "ALL_TO_ALL": "all-to-all",
    "REDUCE_SCATTER": "reduce-scatter",
}
_TO_NEXT_DEVICE = "A send or recv that doesn't name its devices is taken to be between neighbours."
_TWO_SLICES = "The module sends between slices, so that is timed as for 2 of them: see --slices."
_CHAIN_ENDS = {"AsyncCollectiveStart": "start", "AsyncCollectiveDone": "done"}


def collectives_in(region: Region) -> list[Node]:
    return [node for node in region.nodes if node.opcode in opcodes.COLLECTIVE]


def fused_role(region: Region) -> str:
    """A collective fused with compute is repeated in a start, any number of steps, and a done."""
    for node in region.nodes:
        if node.opcode == "custom-call" and (
            end := _CHAIN_ENDS.get(node.instruction.string("custom_call_target"))
        ):
            return end
    waits = any(n.opcode == "input" and n.shape.memory_space == layouts.SEMAPHORES for n in region.nodes)
    return "step" if waits else ""


def chain_of(collective: Node) -> tuple[str | None, str | None]:
    return collective.instruction.attr("channel_id"), _frontend(collective.instruction).get("chain_id")


def transfer_of(collectives: Sequence[Node], region: Region, network: Network, driver: str) -> Transfer:
    """The collectives of one op, one after another."""
    parts = [_transfer(node, region, network, driver) for node in collectives]
    links = 0
    for part in parts:
        links |= part.links
    return replace(
        max(parts, key=lambda part: part.seconds),
        seconds=sum(part.seconds for part in parts),
        size_bytes=sum(part.size_bytes for part in parts),
        hbm_bytes=sum(part.hbm_bytes for part in parts),
        links=links,
    )


def _transfer(node: Node, region: Region, network: Network, driver: str) -> Transfer:
    kind, operands = node.opcode, node.operands
    if kind == "ragged-all-to-all" or node.instruction.attr("slice_sizes"):
        operands = operands[:1]  # the others are the buffer to write into, and offsets
    size = sum(operand.shape.unpadded_bytes for operand in operands)
    if kind == "all-reduce" and _is_scattered(node, region):
        kind = "reduce-scatter"
    groups = network.everyone if means_all_devices(node.instruction) else device_groups(node.instruction)
    return network.transfer(kind, size, groups, driver, _piece_bytes(node))


def _is_scattered(all_reduce: Node, region: Region) -> bool:
    """Before 7x, a reduce-scatter is a fusion of an all-reduce and a slice."""
    users = [node for node in region.nodes if all_reduce in node.operands]
    return bool(users) and all(user.opcode == "dynamic-slice" for user in users)


def _piece_bytes(node: Node) -> float:
    """A shard's contiguous run in the whole array. Before layouts, the compiler can still make it one."""
    if node.opcode not in ("all-gather", "reduce-scatter"):
        return math.inf
    shard = next((node.operands[0] if node.opcode == "all-gather" else node).shape.leaves(), None)
    along = node.instruction.ints("dimensions")
    if not shard or not along or along[0] >= shard.rank or not layouts.has_tiles(shard):
        return math.inf
    outer = shard.minor_to_major[shard.minor_to_major.index(along[0]) + 1 :]
    pieces = math.prod(shard.dims[d] for d in outer)
    if outer and along[0] == shard.minor_to_major[0]:
        pieces = -(-pieces // layouts.SUBLANES)  # a tile's rows lie together
    return max(shard.unpadded_bytes / pieces, 1) if pieces > 1 else math.inf


def send_or_recv(instruction: Instruction, network: Network, driver: str) -> OpCost | None:
    """The send carries the transfer, or failing one the recv. None if it is to or from the host."""
    fields = _frontend(instruction)
    size = instruction.shape.elements[0].unpadded_bytes if instruction.shape.elements else 0
    if "_xla_megascale_transfer_type" in fields:
        kind = _BETWEEN_SLICES.get(fields["_xla_megascale_transfer_type"], "collective-permute")
        chain, transfer = fields.get("_xla_host_transfer_rendezvous"), network.between_slices(kind, size)
        guess = _TWO_SLICES if network.slices == 1 else None
        carries = instruction.opcode == "send"
    elif instruction.flag("is_host_transfer"):
        return None
    else:
        pairs = send_pairs(instruction)
        chain, transfer = instruction.attr("channel_id"), network.send(size, pairs, driver)
        guess = None if pairs else _TO_NEXT_DEVICE
        carries = instruction.opcode == "send" or all(i.opcode != "send" for i in instruction.computation)
    if not carries:
        return replace(FREE, role="start", chain=chain)
    return replace(OpCost.of_transfer(transfer, "start", chain), assumptions=(guess,) if guess else ())


def _frontend(instruction: Instruction) -> dict[str, str]:
    return dict(_FRONTEND_FIELD.findall(instruction.attr("frontend_attributes") or ""))
