"""The cost of a collective or a message: who drives it, and the transfer that it makes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from hlotool.analysis.arguments import Contents
from hlotool.analysis.asynchronous import FUSED_DONE, FUSED_START
from hlotool.analysis.collectives import Collective
from hlotool.analysis.routed_rows import RAGGED_EXCHANGE, exchanged_rows
from hlotool.analysis.run_time import RunTime
from hlotool.analysis.values import Value
from hlotool.costmodel import layouts, offload
from hlotool.costmodel.cost import FREE, OpCost, Transfer
from hlotool.costmodel.network import ALGORITHMS, Network
from hlotool.costmodel.region import Node, Region
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.attributes import frontend_attributes
from hlotool.hlo.groups import means_all_devices, replica_groups, send_pairs

_BALANCED = (
    "Routing is taken to be balanced: a ragged all-to-all sends what fills the smaller of its two buffers, "
    "spread evenly. XLA's own ops have fixed shapes, and work on all rows of the larger."
)
_ALONE = (
    "A collective with no replica groups has only one device in its group here, so it costs nothing: "
    "check the header's num_partitions and replica_count, and its channel_id."
)
_TO_NEXT_DEVICE = "A send or recv that doesn't name its devices is taken to be between neighbours."
_TWO_SLICES = "The module sends between slices, so that is timed as for 2 of them: see --slices."


def phase_of(collective: Instruction, region: Region, holder: Instruction) -> tuple[str, Hashable]:
    """With its chain: a collective fused with compute is repeated in a start, any steps, and a done."""
    if holder.opcode != "fusion":
        return "start" if opcodes.is_async_start(holder.opcode) else "", None
    chain = collective.attr("channel_id"), frontend_attributes(collective).get("chain_id")
    for node in region.nodes:
        if node.target in (FUSED_START, FUSED_DONE):
            return "start" if node.target == FUSED_START else "done", chain
    waits = any(n.opcode == "input" and n.shape.memory_space == layouts.SEMAPHORES for n in region.nodes)
    return ("step", chain) if waits else ("", None)


def transfer_cost(
    nodes: Sequence[Node],
    holder: Instruction,
    network: Network,
    phase: str,
    chain: Hashable,
    contents: Contents,
) -> OpCost:
    """The collectives of one op, one after another."""
    machine = network.machine
    kind = Collective(nodes[0].instruction, holder).kind
    driver = "fused" if chain else machine.driver_of(kind) if phase else "blocking"
    offloaded = phase == "start" and offload.is_on_sparsecore(holder) and machine.chip.sparsecore_collectives
    if offloaded and machine.collectives == "as-compiled":
        driver = "sparsecore"
    elif not phase and machine.collectives == "sparsecore":
        driver = "sparsecore"  # it blocks for want of anything to overlap, but is offloaded all the same
    shares = [_share_sent(node, contents) for node in nodes]
    parts = [
        _transfer(node, holder, network, driver, share)
        for node, (share, _) in zip(nodes, shares, strict=True)
    ]
    transfer = replace(
        max(parts, key=lambda part: part.seconds),
        seconds=sum(part.seconds for part in parts),
        size_bytes=sum(part.size_bytes for part in parts),
        hbm_bytes=sum(part.hbm_bytes for part in parts),
        links=reduce(or_, (part.links for part in parts)),
    )
    if not transfer.seconds:
        is_stated = transfer.kind == "collective-permute" or replica_groups(nodes[0].instruction)
        return FREE if is_stated else OpCost(assumptions=(_ALONE,))
    if offloaded and transfer.sparsecores:
        transfer = replace(transfer, sparsecores=min(offload.sparsecores_used(holder), machine.sparsecores))
    cost = OpCost.of_transfer(transfer, phase, chain)
    assumed = tuple(sentence for _, sentences in shares for sentence in sentences)
    return replace(cost, assumptions=assumed) if assumed else cost


def _share_sent(node: Node, contents: Contents) -> tuple[float, tuple[str, ...]]:
    """Of its input, by the device that sends most, and what that assumes."""
    if node.opcode != RAGGED_EXCHANGE:
        return 1, ()
    rows, sizes = max(node.operands[0].shape.dims[0], 1), node.operands[3].instruction
    outcomes = RunTime(sizes.computation.module, contents).of([Value(sizes)])
    if most := max(sum(sent or ()) for (sent,) in outcomes.kinds):
        return min(max(most, 1) / rows, 1), outcomes.assumptions
    return exchanged_rows(node.instruction) / rows, (_BALANCED,)


def _transfer(node: Node, holder: Instruction, network: Network, driver: str, share: float) -> Transfer:
    collective = Collective(node.instruction, holder)
    groups = network.everyone if means_all_devices(node.instruction) else collective.groups
    return network.transfer(
        collective.kind, collective.operand_bytes * share, groups, driver, _piece_bytes(node)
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


def message_cost(instruction: Instruction, network: Network) -> OpCost:
    """A send, recv, infeed or outfeed. Between devices the send carries it, or failing one the recv."""
    is_start = instruction.opcode in opcodes.POINT_TO_POINT
    fields = frontend_attributes(instruction)
    size = instruction.shape.elements[0].unpadded_bytes if instruction.shape.elements else 0
    if is_start and "_xla_megascale_transfer_type" in fields:
        kind = fields["_xla_megascale_transfer_type"].lower().replace("_", "-")
        kind = kind if kind in ALGORITHMS else "collective-permute"
        chain, transfer = fields.get("_xla_host_transfer_rendezvous"), network.between_slices(kind, size)
        guess = _TWO_SLICES if network.machine.slices == 1 else None
        carries = instruction.opcode == "send"
    elif not is_start or instruction.flag("is_host_transfer"):
        to_host = instruction.opcode in ("send", "outfeed")
        data = instruction.operands[0] if to_host else instruction
        transfer = offload.host_transfer(data.shape.unpadded_bytes, network.machine, to_host=to_host)
        return OpCost.of_transfer(transfer, "start" if is_start else "")
    else:
        pairs = send_pairs(instruction)
        chain, transfer = instruction.attr("channel_id"), network.send(size, pairs)
        guess = None if pairs else _TO_NEXT_DEVICE
        carries = instruction.opcode == "send" or all(i.opcode != "send" for i in instruction.computation)
    if not carries:
        return OpCost(phase="start", chain=chain)
    return replace(OpCost.of_transfer(transfer, "start", chain), assumptions=(guess,) if guess else ())
