"""Hands large gathers to the SparseCores, where the chip or its flags say so.

Evidence: in the compiled 7x steps, with the flag or without, every gather of 32,768 indices or more from a
table of 4 MiB or more is offloaded, but for one of narrow rows. One of 1,024 rows in a profile isn't.
Their all-reduces of under 200 KiB all stay on the TensorCore.
No compiled step shows how many axes an offload may span on other chips: that is from MaxText's list of flags.
"""

from __future__ import annotations

from hlotool.analysis.effects import main_computations
from hlotool.hlo import Builder, Computation, Instruction, Module, Shape
from hlotool.hlo.groups import device_groups
from hlotool.machine.machine import Machine
from hlotool.machine.torus import Torus
from hlotool.rewrite.base import PassContext

_LEAST_INDICES, _LEAST_TABLE_BYTES = 1 << 13, 1 << 22
_LEAST_REDUCED_BYTES = 200 << 10


def run(module: Module, context: PassContext) -> list[str]:
    if not context.machine.switches.offloads_gathers:
        return []
    assumed = []
    for computation in main_computations(module):
        if gathers := list(filter(_is_large, computation.find("gather"))):
            dones = [_offload(gather, context.machine.sparsecores) for gather in gathers]
            if module.is_scheduled:
                _spread(computation, dones)
            assumed = ["Large gathers are taken to run on SparseCores, beside other work."]
    return assumed


def _spread(computation: Computation, dones: list[Instruction]) -> None:
    """In an order that stands, each starts once it has its operands and ends where it is first needed."""
    places: dict[Instruction, float] = {i: n for n, i in enumerate(computation.instructions)}
    for done in dones:
        places[done] = min((places[user] - 0.5 for user in done.users), default=places[done])
    for start in (done.operands[0] for done in dones):
        places[start] = max(places[operand] for operand in start.operands) + 0.25
    computation.reorder(sorted(places, key=places.__getitem__))


def is_left_to_tensorcore(collective: Instruction, kind: str, machine: Machine) -> bool:
    """Whether XLA keeps this one back, though it offloads others of its kind."""
    if machine.collectives != "as-compiled" or not machine.offloads(kind):
        return False
    if kind == "all-reduce":
        return collective.opcode == kind and collective.shape.unpadded_bytes < _LEAST_REDUCED_BYTES
    if not machine.switches.not_offloaded or not collective.attr("replica_groups"):
        return False
    axes = len(Torus(machine).footprint(device_groups(collective)).spans)
    return (kind, axes) in machine.switches.not_offloaded


def _is_large(gather: Instruction) -> bool:
    table, indices = (operand.shape for operand in gather.operands)
    count = indices.element_count // max(len(gather.ints("start_index_map")), 1)
    return count >= _LEAST_INDICES and table.unpadded_bytes >= _LEAST_TABLE_BYTES


def _offload(gather: Instruction, cores: int) -> Instruction:
    body = Builder(gather.computation.module.add_computation(f"async_{gather.name}"))
    body.computation.root = body.clone(gather, [body.parameter(x.shape) for x in gather.operands])
    body.computation.attrs["execution_thread"] = thread = '"sparsecore"'
    builder = Builder(gather.computation, like=gather)
    start = builder.op(
        "async-start",
        *gather.operands,
        shape=Shape.tuple_of([Shape.tuple_of(x.shape for x in gather.operands), gather.shape]),
        name=gather.computation.module.unique_name("gather-start"),
        calls=body.computation,
        async_execution_thread=thread,
        backend_config=f'{{"sparse_core_config":{{"core_ids":{list(range(cores))}}}}}',
    )
    done = builder.op("async-done", start, shape=gather.shape)
    gather.computation.replace(gather, done)
    return done
