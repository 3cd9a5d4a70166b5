"""The memory that a computation's nodes make and read, whatever their order."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from hlotool.analysis.aliasing import aliases, updated_operand
from hlotool.costmodel.memory.liveness import Liveness, Value, leaves, subtree
from hlotool.hlo import Computation, Instruction, opcodes
from hlotool.passes.schedule.queries import FREE, ModuleQueries

_VMEM = 1


class Buffers:
    """Counts only temporaries: parameters, a loop's state and the program's outputs are there throughout."""

    def __init__(
        self, computation: Computation, number: Mapping[Instruction, int], queries: ModuleQueries
    ) -> None:
        liveness = queries.liveness(computation)
        self._number = number
        self._queries = queries
        self._readers: dict[Value, list[int]] = {value: [] for value in liveness.values}
        for instruction, node in number.items():
            if instruction.opcode not in FREE:
                for value in dict.fromkeys(leaves(liveness.operands(instruction))):
                    self._readers[value].append(node)
        overwrites = dict(_overwrites(liveness))
        self.hazards = list(self._hazards(liveness, overwrites))
        """Pairs of nodes that share memory, and so must keep their order."""
        self.sizes: list[int] = []
        self.makes: list[list[int]] = [[] for _ in number]
        self.reads: list[list[int]] = [[] for _ in number]
        self.reader_counts: list[int] = []
        """One more than its readers for a result, which is never freed."""
        self.inner = [
            queries.inner_bytes(instruction) if instruction.opcode in opcodes.CONTROL_FLOW else 0
            for instruction in number
        ]
        self._count(liveness, overwrites)
        self.made_bytes = [sum(self.sizes[buffer] for buffer in made) for made in self.makes]

    def _count(self, liveness: Liveness, overwrites: Mapping[Value, Value]) -> None:
        computation = liveness.computation
        is_body = computation in self._queries.loop_bodies
        results = set(leaves(liveness.root))
        runs: dict[Value, list[Value]] = {}
        for value in liveness.values:
            run = runs.get(overwrites.get(value, value))
            if run is None or (run[0].instruction.opcode in FREE and not is_body):
                run = []
            run.append(value)
            runs[value] = run
        for first, run in runs.items():
            if first is not run[0] or not first.size or first.instruction.opcode in FREE:
                continue
            is_result = not results.isdisjoint(run)
            if is_result and (is_body or computation is self._queries.module.entry):
                continue
            buffer, maker = len(self.sizes), self._number[first.instruction]
            readers = {node: None for value in run for node in self._readers[value]} or {maker: None}
            self.sizes.append(first.size)
            self.reader_counts.append(len(readers) + is_result)
            self.makes[maker].append(buffer)
            for node in readers:
                self.reads[node].append(buffer)

    def _hazards(self, liveness: Liveness, overwrites: Mapping[Value, Value]) -> Iterator[tuple[int, int]]:
        """To read a value after its update in place costs a copy, or is wrong once buffers are assigned."""
        assigned = self._queries.buffers_assigned
        pairs = [*overwrites.items()]
        if assigned:
            pairs += self._replaced_inputs(liveness, overwrites)
            yield from itertools.pairwise(self._vmem_users(liveness))
        writes = [(self._number[new.instruction], old) for new, old in pairs]
        writes += (
            (node, value)
            for instruction, node in self._number.items()
            if instruction.opcode not in opcodes.NEVER_CALLS
            for value in _written_operands(liveness, instruction, assigned)
        )
        seen: dict[Value, int] = {}  # readers that are behind an earlier write, which is a reader too
        for writer, old in sorted(writes, key=lambda write: write[0]):
            readers = self._readers[old]
            limit = bisect.bisect_left(readers, writer)
            yield from ((reader, writer) for reader in readers[seen.get(old, 0) : limit])
            if readers[limit : limit + 1] == [writer]:
                seen[old] = limit

    def _replaced_inputs(
        self, liveness: Liveness, overwrites: Mapping[Value, Value]
    ) -> Iterator[tuple[Value, Value]]:
        """A loop's next state is written over the present one, and an output over a donated argument."""
        module = self._queries.module
        trees = (
            [(liveness.root, liveness.parameters)]
            if liveness.computation in self._queries.loop_bodies
            else []
        )
        if liveness.computation is module.entry:
            for output, argument in aliases(module.attrs.get("input_output_alias")):
                trees.append(
                    (subtree(liveness.root, output) or (), (subtree(liveness.parameters, argument) or (),))
                )
        for results, inputs in trees:
            for new, old in zip(leaves(results), leaves(inputs), strict=False):
                while new in overwrites:
                    new = overwrites[new]
                yield new, old

    def _vmem_users(self, liveness: Liveness) -> list[int]:
        nodes: set[int] = set()
        for value in liveness.values:
            if value.shape.memory_space == _VMEM and value.instruction.opcode not in FREE:
                nodes.update((self._number[value.instruction], *self._readers[value]))
        return sorted(nodes)

    def profile(self, order: Sequence[int]) -> tuple[list[int], list[int]]:
        """The bytes alive before each node of an order, and those in use while it runs."""
        unread, sizes = self.reader_counts.copy(), self.sizes
        alive, before, during = 0, [], []
        for node in order:
            before.append(alive)
            alive += self.made_bytes[node]
            during.append(alive + self.inner[node])
            for buffer in self.reads[node]:
                unread[buffer] -= 1
                if not unread[buffer]:
                    alive -= sizes[buffer]
        return before, during

    def peak(self, order: Sequence[int]) -> int:
        return max(self.profile(order)[1])


def _written_operands(liveness: Liveness, instruction: Instruction, assigned: bool) -> Iterator[Value]:
    """Those that its result shares memory with. Once buffers are assigned, a callee may write to any."""
    operands = liveness.operands(instruction)
    if assigned and instruction.opcode in ("call", "conditional", "sort"):
        yield from leaves(operands)
    for _, source in aliases(instruction.attr("output_to_operand_aliasing")):
        yield from leaves(subtree(operands, source) or ())
    if opcodes.is_async_start(instruction.opcode):
        number = 1 if instruction.attr("slice_sizes") else updated_operand(instruction, 0)
        yield from leaves(() if number is None else operands[number : number + 1])


def _overwrites(liveness: Liveness) -> Iterator[tuple[Value, Value]]:
    """Each value that is made by updating another in place, with that one."""
    for value in liveness.values:
        instruction = value.instruction
        if value.continues:
            yield value, value.continues
        elif instruction.operands and instruction.opcode not in opcodes.CONTROL_FLOW:
            number = updated_operand(instruction, value.index)
            if number is not None and number < len(instruction.operands):
                old = liveness.trees[instruction.operands[number]]
                if isinstance(old, Value):
                    yield value, old
