"""Rewrites newer libtpu's SparseCore calls, which get their operands late, as ordinary asynchronous calls.

    s = custom-call-start(), called_computations={f}
    u = custom-call-update(s, x)                       =>    s = call-start(x), to_apply=f
    d = custom-call-done(u)                                  d = call-done(s)

The start only prepares the SparseCore. The work begins at the update that gives the last operand.
"""

from __future__ import annotations

from hlotool.hlo.instruction import Instruction
from hlotool.hlo.module import Module
from hlotool.hlo.shape import Shape

_DROPPED = ("custom_call_target", "called_computations", "output_to_operand_aliasing")


def with_operands_bound(module: Module) -> Module:
    """The module itself if it has no such call, else a rewritten copy."""
    if not module.is_scheduled or not _chains(module):
        return module
    module = module.copy()
    for chain in _chains(module):
        _bind(chain)
    return module


def _chains(module: Module) -> list[list[Instruction]]:
    """Each as its start, its updates and its done."""
    chains = []
    for computation in module.control_computations():
        for start in computation.find("custom-call-start"):
            chain = [start]
            while len(chain[-1].users) == 1 and chain[-1].opcode != "custom-call-done":
                chain.append(chain[-1].users[0])
            steps = [link.opcode.removeprefix("custom-call-") for link in chain[1:]]
            is_whole = steps == ["update"] * (len(steps) - 1) + ["done"]
            if is_whole and "sparsecore" in start.string("async_execution_thread"):
                callees = start.callees
                if len(callees) == 1 and len(callees[0].parameters) == len(_operands(chain)):
                    chains.append(chain)
    return chains


def _operands(chain: list[Instruction]) -> list[Instruction]:
    return [*chain[0].operands, *(operand for update in chain[1:-1] for operand in update.operands[1:])]


def _bind(chain: list[Instruction]) -> None:
    """The last link before the done becomes the start, so that it keeps its place in the schedule."""
    *prepared, last, done = chain
    start, operands = chain[0], _operands(chain)
    kept = {name: value for name, value in start.attrs.items() if name not in _DROPPED}
    kept["to_apply"] = f"%{start.callees[0].name}"
    last.attrs.clear()
    last.attrs.update(kept)
    last.name, last.opcode, done.opcode = start.name, "call-start", "call-done"
    last.shape = Shape.tuple_of([Shape.tuple_of(operand.shape for operand in operands), done.shape])
    last.set_operands(operands)
    for link in reversed(prepared):
        link.computation.remove(link)
