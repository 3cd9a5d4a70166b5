"""The transfer that a collective, a send or a recv makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hlotool.analysis.asynchronous import FUSED_DONE, FUSED_START
from hlotool.analysis.collectives import Collective
from hlotool.costmodel import layouts
from hlotool.costmodel.cost import FREE, OpCost, Transfer
from hlotool.costmodel.network import ALGORITHMS, Network
from hlotool.costmodel.region import Node, Region
from hlotool.hlo import Instruction
from hlotool.hlo.attributes import frontend_attributes
from hlotool.hlo.groups import means_all_devices, send_pairs

_TO_NEXT_DEVICE = "A send or recv that doesn't name its devices is taken to be between neighbours."
_TWO_SLICES = "The module sends between slices, so that is timed as for 2 of them: see --slices."


def fused_phase(region: Region) -> str:
    """A collective fused with compute is repeated in a start, any number of steps, and a done."""
    for node in region.nodes:
        if node.target in (FUSED_START, FUSED_DONE):
            return "start" if node.target == FUSED_START else "done"
    waits = any(n.opcode == "input" and n.shape.memory_space == layouts.SEMAPHORES for n in region.nodes)
    return "step" if waits else ""


def chain_of(collective: Instruction) -> tuple[str | None, str | None]:
    return collective.attr("channel_id"), frontend_attributes(collective).get("chain_id")


def transfer_of(nodes: Sequence[Node], holder: Instruction, network: Network, driver: str) -> Transfer:
    """The collectives of one op, one after another."""
    parts = []
    for node in nodes:
        collective = Collective(node.instruction, holder)
        groups = network.everyone if means_all_devices(node.instruction) else collective.groups
        parts.append(
            network.transfer(collective.kind, collective.operand_bytes, groups, driver, _piece_bytes(node))
        )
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


def send_or_recv(instruction: Instruction, network: Network) -> OpCost | None:
    """The send carries the transfer, or failing one the recv. None if it is to or from the host."""
    fields = frontend_attributes(instruction)
    size = instruction.shape.elements[0].unpadded_bytes if instruction.shape.elements else 0
    if "_xla_megascale_transfer_type" in fields:
        kind = fields["_xla_megascale_transfer_type"].lower().replace("_", "-")
        kind = kind if kind in ALGORITHMS else "collective-permute"
        chain, transfer = fields.get("_xla_host_transfer_rendezvous"), network.between_slices(kind, size)
        guess = _TWO_SLICES if network.slices == 1 else None
        carries = instruction.opcode == "send"
    elif instruction.flag("is_host_transfer"):
        return None
    else:
        pairs = send_pairs(instruction)
        chain, transfer = instruction.attr("channel_id"), network.send(size, pairs)
        guess = None if pairs else _TO_NEXT_DEVICE
        carries = instruction.opcode == "send" or all(i.opcode != "send" for i in instruction.computation)
    if not carries:
        return replace(FREE, phase="start", chain=chain)
    return replace(OpCost.of_transfer(transfer, "start", chain), assumptions=(guess,) if guess else ())
